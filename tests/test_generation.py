import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from autorule.core.hardware import Hardware, detect
from autorule.core.models import Pretrained, load_for_inference
from autorule.llm import Sampling, continuous
from autorule.llm.local import LocalModel

EXAMPLES = [{"role": "user", "content": "An example."}, {"role": "assistant", "content": "Yes."}]
QUESTIONS = [
    "Hi",
    "How do I reset my password?",
    "Thanks",
    "Where do I go to track my order?",
    "Hi",
]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("qwen3", {}),
        ("gpt2", {}),
        ("granite", {"attention_multiplier": 0.5}),
        ("smollm3", {"num_attention_heads": 4, "no_rope_layer_interval": 2}),
        ("mistral", {"sliding_window": 16}),
    ],
)
def test_batches_give_the_same_text_as_one_prompt_at_a_time(model_type, settings):
    tokenizer = tiny.chat_tokenizer()
    folder = tiny.save("model", tokenizer, model_type, **settings)
    conversations = [[*EXAMPLES, {"role": "user", "content": text}] for text in QUESTIONS]
    too_long = [{"role": "user", "content": "word " * 2000}]
    local = LocalModel(Pretrained(folder), Hardware("cpu", "float32"), "teacher", batch_size=2)

    found = dict(local.generate([*conversations, too_long], Sampling(max_tokens=6)))

    reference = AutoModelForCausalLM.from_pretrained(folder)
    for index, messages in enumerate(conversations):
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        output = reference.generate(**inputs, max_new_tokens=6, do_sample=False)
        assert found[index].text == tokenizer.decode(output[0, -6:]).strip()
        assert found[index].cut_short
    assert "longer than the model's context" in found[len(conversations)].error


def local_model(folder):
    return LocalModel(Pretrained(folder), Hardware("cpu", "float32"), "teacher", batch_size=8)


def asked(*questions):
    return [[{"role": "user", "content": text}] for text in questions]


def test_sequences_that_outgrow_the_cache_wait_and_end_the_same(monkeypatch):
    local = local_model(tiny.save("model", tiny.chat_tokenizer(), "llama"))
    roomy = dict(local.generate(asked(*QUESTIONS), Sampling(max_tokens=40)))
    monkeypatch.setattr(continuous, "_STRIDE", 4)
    monkeypatch.setattr(continuous, "_PROMPT_TOKENS_A_STEP", 5)
    monkeypatch.setattr(continuous, "_CACHE_BYTES", 90 * 512)  # 90 of this model's tokens.
    assert dict(local.generate(asked(*QUESTIONS), Sampling(max_tokens=40))) == roomy


@pytest.mark.parametrize("settings", [{}, {"sliding_window": 16}], ids=["continuous", "padded"])
def test_a_chain_is_opened_for_the_model_and_closed_at_its_budget(settings):
    tokenizer = tiny.chat_tokenizer()
    tokenizer.chat_template += "{{ '<think></think>' if enable_thinking is false }}"
    local = local_model(
        tiny.save("model", tokenizer, "mistral", **{"sliding_window": None, **settings})
    )
    written = []

    def answer(**sampling):
        answers = local.generate(asked("Hi"), Sampling(**sampling), lambda: written.append(1))
        return dict(answers)[0]

    unbounded = answer(max_tokens=5, thinking=True)
    bounded = answer(max_tokens=30, thinking=True, thinking_tokens=5)
    direct = answer(max_tokens=30, thinking=False, thinking_tokens=5)

    assert unbounded.reasoning
    assert not unbounded.text
    assert bounded.reasoning == unbounded.reasoning
    assert bounded.text
    assert not direct.reasoning
    assert "</think>" not in direct.text
    assert len(written) == 5 + 30 + 30


@pytest.mark.skipif(not detect("cpu").with_int8(True).int8, reason="int8 needs an x86 CPU")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_int8_stays_close_to_fp32_whatever_shares_the_batch(dtype):
    source = Pretrained(tiny.save("model", tiny.chat_tokenizer(), "qwen2", initializer_range=0.05))
    exact = load_for_inference(source.causal_model, Hardware("cpu", "float32"))
    rounded = load_for_inference(source.causal_model, Hardware("cpu", dtype, int8=True))
    tokens = torch.randint(700, (3, 20), generator=torch.Generator().manual_seed(0))

    with torch.inference_mode():
        wanted, found = exact(tokens).logits, rounded(tokens).logits.float()
        alone = rounded(tokens[:1]).logits.float()
    assert 0 < (found - wanted).norm() / wanted.norm() < 0.05
    assert (alone - found[:1]).norm() / alone.norm() < 0.01
