"""Write SmolLM2 or SmolLM3 as GGUF for llama.cpp, whose conda package has no converter.

pip install gguf
python experiments/llama_cpp/to_gguf.py HuggingFaceTB/SmolLM3-3B smollm3.gguf
"""

import json
import re
import sys

import gguf
import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer


def interleave_halves(weight: np.ndarray, heads: int) -> np.ndarray:
    """transformers rotates a head's two halves against each other; llama.cpp, its neighbours."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def main(name: str, path: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")
    tokenizer, config = AutoTokenizer.from_pretrained(name), model.config
    writer = gguf.GGUFWriter(path, config.model_type, use_temp_file=True)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    ids, kinds = range(len(tokenizer)), gguf.TokenType
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe" if config.model_type == "smollm3" else "smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    added = {  # Think tags must not be control tokens, which the server would not print.
        id_: kinds.CONTROL if token.special else kinds.USER_DEFINED
        for id_, token in tokenizer.added_tokens_decoder.items()
    }
    writer.add_token_types([added.get(id_, kinds.NORMAL) for id_ in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    # These tags are transformers' own, and llama.cpp cannot read them.
    writer.add_chat_template(re.sub(r" *{% (end)?generation %}\n", "", tokenizer.chat_template))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    rotated = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for key, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        weight = weight.astype(np.float16) if weight.ndim > 1 else weight
        if heads := rotated.get(key.split(".")[-2]):
            weight = interleave_halves(weight, heads)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
