import pytest
import tiny
from transformers import AutoModelForCausalLM

from autorule.hardware import Hardware
from autorule.llm import Sampling
from autorule.llm.local import LocalModel
from autorule.models import Pretrained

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
    [("llama", {}), ("qwen3", {}), ("mistral", {"sliding_window": 16})],
    ids=["packed llama", "packed qwen3", "padded"],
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
