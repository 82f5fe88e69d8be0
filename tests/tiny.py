"""Tiny models of real architectures, built on the spot so that tests download nothing."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from autorule.core.resources import bundled

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 1024,
}


def _trained_tokenizer(special_tokens):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    files = [
        bundled("samples") / "helpdesk.jsonl",
        bundled("prompts") / "judge/conversation_first.jinja",
    ]
    corpus = [file.read_text() for file in files] + ["Yes", "No", " Yes", " No"] * 500
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def chat_tokenizer():
    return PreTrainedTokenizerFast(
        tokenizer_object=_trained_tokenizer(["<|pad|>", "<|im_start|>", "<|im_end|>"]),
        pad_token="<|pad|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def base_tokenizer():
    return PreTrainedTokenizerFast(tokenizer_object=_trained_tokenizer(["</s>"]), eos_token="</s>")


def pair_tokenizer():
    tokenizer = _trained_tokenizer(["[PAD]", "[CLS]", "[SEP]"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", 1), ("[SEP]", 2)],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def save(folder, tokenizer, model_type, *, classifier=False, **settings):
    torch.manual_seed(0)
    if model_type != "bert":
        settings = {"num_key_value_heads": 2, "bos_token_id": None, **settings}
    settings = {
        "vocab_size": len(tokenizer),
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "initializer_range": 0.2,  # Large, so that outputs depend visibly on inputs.
        **SHAPE,
        **settings,
    }
    kind = AutoModelForSequenceClassification if classifier else AutoModelForCausalLM
    kind.from_config(AutoConfig.for_model(model_type, **settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_parrot(folder, answer):
    """A chat model trained to give one answer to whatever it is asked."""
    tokenizer = chat_tokenizer()
    model = AutoModelForCausalLM.from_pretrained(
        save(folder, tokenizer, "llama", initializer_range=0.02)
    )
    ending = tokenizer("<|im_end|>\n<|im_start|>assistant\n").input_ids
    reply = tokenizer(answer + "<|im_end|>").input_ids
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(200):
        noise = torch.randint(3, len(tokenizer), (2, 10 + 30 * (step % 20)))
        tokens = torch.cat([noise, torch.tensor([ending + reply] * 2)], dim=1)
        logits = model(tokens, logits_to_keep=len(reply) + 1).logits[:, :-1]
        torch.nn.functional.cross_entropy(
            logits.transpose(1, 2), tokens[:, -len(reply) :]
        ).backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    return str(folder)


def save_embedder(folder, synonyms):
    """An encoder to which the words in each list of `synonyms` mean the same."""
    tokenizer = pair_tokenizer()
    model = AutoModel.from_pretrained(save(folder, tokenizer, "bert", classifier=True))
    table = model.get_input_embeddings().weight.data
    for words in synonyms:
        ids = [tokenizer(f" {word}", add_special_tokens=False).input_ids[-1] for word in words]
        table[ids] = 100 * table[ids[0]]
    model.save_pretrained(folder)
    return str(folder)
