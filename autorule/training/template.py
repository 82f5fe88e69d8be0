"""Give a base model a chat template, and the tokens that it needs."""

from typing import Any

from autorule import resources
from autorule.files import read_text

_START_OF_TURN, _END_OF_TURN, _PAD = "<|im_start|>", "<|im_end|>", "<|pad|>"


def install(tokenizer: Any) -> None:
    template = resources.resolve("prompts/chat_template.jinja", "prompts")
    tokenizer.chat_template = read_text(template)
    tokenizer.add_tokens([_START_OF_TURN], special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": _END_OF_TURN, "pad_token": _PAD})


def adopt_tokens(model: Any, tokenizer: Any) -> None:
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    for config in (model.config.get_text_config(), model.generation_config):
        config.eos_token_id, config.pad_token_id = tokenizer.eos_token_id, tokenizer.pad_token_id


def trainable_embeddings(model: Any) -> dict[str, Any]:
    """LoRA freezes the embeddings and the head, where the new tokens have to be learnt."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module in (embeddings, head)]
    return {
        "modules_to_save": [name.rpartition(".")[2] for name in names],
        "ensure_weight_tying": head.weight is embeddings.weight,
    }
