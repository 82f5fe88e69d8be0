"""Tiny random models of today's families, with TRL's copies of their real chat templates."""

import json
from pathlib import Path

import datasets
import peft
import pytest
import tiny
import torch
import transformers
import trl
from conftest import RULES_ALONE, read_rows, sets, user, write_rows
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from autorule import AutoRuleError, Reward
from autorule.core.chat import ChatEncoder
from autorule.core.conversation import Response
from autorule.core.markup import ReplyFormat
from autorule.core.models import Pretrained
from autorule.integrations.server import read_sample
from autorule.llm import Sampling
from autorule.llm.local import LocalModel
from autorule.reward.model import RewardEncoder

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
CHATML = ["<|im_end|>", "<|im_start|>"]
HARMONY = ["<|return|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|call|>"]
GEMMA_4 = ["<turn|>", "<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]
# The template, the special tokens with the last of a turn first, and a thought before an answer.
FAMILIES = {
    "qwen3": ("qwen3", CHATML, "<think>\n{}\n</think>\n\n{}"),
    "qwen3_5": ("qwen3_5_think", CHATML, "{}\n</think>\n\n{}"),
    "gemma3": ("gemma3", ["<end_of_turn>", "<start_of_turn>"], None),
    "gemma4": ("gemma4", GEMMA_4, "<|channel>thought\n{}<channel|>{}"),
    "gpt_oss": (
        "gptoss",
        HARMONY,
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
    ),
    "llama": ("llama3_1", ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"], None),
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
HAS_E = {"text": "It has an e.", "check": {"regex": "^.{0,6}e"}}


def tokenizer_of(template, specials):
    return PreTrainedTokenizerFast(
        tokenizer_object=tiny._trained_tokenizer(["<pad>", "<bos>", *specials]),
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token=specials[0],
        chat_template=(TEMPLATES / f"{template}.jinja").read_text(),
    )


def save(family):
    tokenizer = tokenizer_of(*FAMILIES[family][:2])
    text = tiny.SHAPE | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 16}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": tokenizer.eos_token_id}
    linear = {f"linear_{name}": 16 for name in ("key_head_dim", "value_head_dim")}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [1, 1, 0],
        "partial_rotary_factor": 0.25,
    }
    whole = {
        "qwen3_5": {
            "text_config": text
            | linear
            | {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": rope},
            "vision_config": {
                "depth": 1,
                "hidden_size": 16,
                "intermediate_size": 16,
                "num_heads": 1,
                "out_hidden_size": 32,
            },
        },
        "gemma3": {
            "text_config": text,
            "vision_config": VISION | {"image_size": 28, "patch_size": 14},
            "mm_tokens_per_image": 4,
        },
        "gemma4": {
            "text_config": text
            | {
                "vocab_size_per_layer_input": len(tokenizer),
                "hidden_size_per_layer_input": 8,
                "global_head_dim": 16,
            },
            "vision_config": VISION | {"num_key_value_heads": 1, "head_dim": 16},
        },
    }
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1} if family == "gpt_oss" else {}
    torch.manual_seed(0)
    kind = "AutoModelForImageTextToText" if family in whole else "AutoModelForCausalLM"
    config = AutoConfig.for_model(family, **whole.get(family, text | experts))
    getattr(transformers, kind).from_config(config).save_pretrained(family)
    tokenizer.save_pretrained(family)
    return family


def load(folder):
    return getattr(
        transformers, AutoConfig.from_pretrained(folder).architectures[0]
    ).from_pretrained(folder)


@pytest.fixture
def train_lora(train):
    Path("e.json").write_text(json.dumps([HAS_E]))
    lora = sets(
        grpo__lora={"rank": 2}, grpo__trainer__num_generations=4, grpo__trainer__max_steps=3
    )
    return lambda policy, *more: train(
        "--policy", policy, "--rules=e.json", *RULES_ALONE, *lora, *more
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_saves_the_model_that_it_trained(train_lora, family):
    no_thinking = sets(grpo__trainer__chat_template_kwargs={"enable_thinking": False})
    assert "Nothing was learnt" not in train_lora(save(family), *no_thinking).err

    base, saved = load(family).state_dict(), load("run/grpo/model").state_dict()
    both = peft.PeftModel.from_pretrained(load(family), "run/grpo/adapter").merge_and_unload()
    assert any(not torch.equal(base[name], saved[name]) for name in base)
    for merged in (both, Pretrained("run/grpo/adapter").causal_model("float32")):
        assert all(torch.allclose(each, saved[name]) for name, each in merged.state_dict().items())


def test_an_adapter_must_fit_its_model(train_lora):
    train_lora(save("llama"))
    adapter = json.loads((file := Path("run/grpo/adapter/adapter_config.json")).read_text())
    file.write_text(json.dumps(adapter | {"base_model_name_or_path": save("gemma3")}))
    with pytest.raises(AutoRuleError, match="does not fit"):
        Pretrained("run/grpo/adapter").causal_model("float32")


def test_an_adapter_of_a_models_text_part_still_loads():
    text_part = transformers.AutoModelForCausalLM.from_pretrained(save("qwen3_5"))
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    (adapted := peft.get_peft_model(text_part, lora)).save_pretrained("adapter")
    ids = torch.tensor([[5, 6, 7]])
    found = Pretrained("adapter").causal_model("float32")(ids).logits
    assert torch.allclose(found, adapted(ids).logits, atol=1e-4)


@pytest.mark.parametrize("family", [name for name, each in FAMILIES.items() if each[2]])
def test_only_a_familys_answer_earns_a_reward(family):
    tokenizer, form = AutoTokenizer.from_pretrained(save(family)), FAMILIES[family][2]
    texts = [form.format("I thank them.", "It is."), form.format("A secret.", "I thank you.")]
    texts = [text + tokenizer.eos_token for text in texts] + [
        form.split("{}")[0] + "I thank them, and"
    ]
    ids = [tokenizer(text, add_special_tokens=False).input_ids for text in texts]
    seen = [
        [{"role": "assistant", "content": each}]
        for each in tokenizer.batch_decode(ids, skip_special_tokens=True)
    ]
    rules = [
        {"text": "It thanks.", "check": {"contains": "thank"}},
        {"text": "It leaks.", "kind": "veto", "check": {"contains": "secret"}},
    ]
    reward = Reward.from_rules(rules, overrides={"policy.model": family})
    assert reward([[user("Hi")]] * 3, seen, completion_ids=ids) == [-7.5, 2.5, -7.5]


@pytest.mark.parametrize("family", ["gemma3", "llama"])
def test_a_policy_that_cannot_think_hides_nothing_in_tags(family):
    veto = {"text": "It leaks.", "kind": "veto", "check": {"contains": "secret"}}
    reward = Reward.from_rules([veto], overrides={"policy.model": save(family)})
    assert reward.score(["Hi"], ["<think>A secret.</think>Hello."])[0]["vetoed_by"]


def test_a_users_own_trainer_decides_whether_its_policy_thinks():
    from datasets import Dataset

    def rule_mean(enable_thinking):
        args = trl.GRPOConfig(
            "out",
            max_steps=1,
            per_device_train_batch_size=2,
            num_generations=2,
            use_cpu=True,
            max_completion_length=4,
            bf16=False,
            report_to="none",
            logging_steps=1,
            chat_template_kwargs={"enable_thinking": enable_thinking},
        )
        reward = Reward.from_rules([{"text": "It has text.", "check": {"min_chars": 1}}])
        prompts = Dataset.from_dict({"prompt": [[user("Hi")]] * 2})
        tokenizer = AutoTokenizer.from_pretrained("qwen3_5")
        trainer = trl.GRPOTrainer("qwen3_5", reward, args, prompts, processing_class=tokenizer)
        trainer.train()
        return trainer.state.log_history[0]["reward/rule_mean"]

    save("qwen3_5")
    assert (rule_mean(True), rule_mean(False)) == (0, 1)


def test_a_run_in_which_no_thought_ends_says_why_nothing_was_learnt(train_lora):
    assert "ended before they gave an answer" in train_lora(save("qwen3_5")).err


def test_eval_keeps_the_templates_settings(autorule, cross_encoder):
    def replies(out, *flags):
        prompts = write_rows("prompts.jsonl", [{"prompt": "Hi"}, {"prompt": "Ho"}])
        command = ["eval", "--policy=qwen3_5", "--baseline=qwen3_5", "--prompts", prompts]
        autorule(
            *command, "--evaluator", cross_encoder, "--set=eval.max_tokens=4", *flags, "--out", out
        )
        return [row["response"] for row in read_rows(f"{out}/eval/outputs.jsonl")]

    save("qwen3_5")
    assert not any(replies("on"))
    assert all(
        replies("off", *sets(grpo__trainer__chat_template_kwargs={"enable_thinking": False}))
    )


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss"])
def test_a_teachers_chain_is_kept_whatever_its_markers(monkeypatch, family):
    from autorule.core.hardware import Hardware

    model = LocalModel(Pretrained(save(family)), Hardware("cpu", "float32"), "teacher", 1)
    tokenizer = AutoTokenizer.from_pretrained(family)
    text = FAMILIES[family][2].format("A is kind.", "Kindness.") + tokenizer.eos_token
    output = tokenizer(text, add_special_tokens=False).input_ids
    for name in ("_decode_padded", "_decode_continuously"):
        monkeypatch.setattr(model, name, lambda *_: [(0, output)])
    ((_, answer),) = model.generate([[user("Why?")]], Sampling(8, thinking=True))
    assert (answer.reasoning, answer.text) == ("A is kind.", "Kindness.")


def test_a_familys_own_tool_calls_are_calls():
    tokenizer = tokenizer_of("gemma4", [*GEMMA_4, '<|"|>'])
    text = 'Wait.<|tool_call>call:find{note:<|"|>thanks<|"|>}<tool_call|>'
    turn = ReplyFormat(ChatEncoder(tokenizer)).read(tokenizer(text).input_ids)
    assert (turn.text, turn.calls[0].name, turn.calls[0].arguments) == (
        "Wait.",
        "find",
        {"note": "thanks"},
    )


def test_markers_that_no_list_has_are_found_in_the_template():
    tokenizer = tiny.chat_tokenizer()
    thought = "{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>{% endif %}"
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace(
        "{{ m.content }}", thought + "{{ m.content }}"
    )
    turn = ReplyFormat(ChatEncoder(tokenizer)).read(tokenizer("<muse>Hm.</muse>Yes.").input_ids)
    assert (turn.thinking, turn.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_a_multimodal_policy_keeps_its_processor_and_trains_no_tower(train, family, monkeypatch):
    Path(save(family), "preprocessor_config.json").write_text('{"size": 28}')
    unused, step = [], torch.optim.AdamW.step

    def noting(self, *more):
        unused.extend(p for group in self.param_groups for p in group["params"] if p.grad is None)
        return step(self, *more)

    monkeypatch.setattr(torch.optim.AdamW, "step", noting)
    Path("e.json").write_text(json.dumps([HAS_E]))
    train("--policy", family, "--rules=e.json", "--set=rm.enabled=false")
    assert not unused  # DDP fails on any.
    for stage in ("sft", "grpo"):
        assert Path(f"run/{stage}/model/preprocessor_config.json").read_text() == '{"size": 28}'


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_policy_that_cannot_be_a_reward_model_is_refused_before_sft(train, flags):
    said = train("--policy", save("gemma4"), "--set=rm.base=null", *flags, expect=2).err
    assert "rm.base" in said
    assert not Path("run/sft/model").exists()


def test_sft_does_not_teach_an_empty_thought(train, monkeypatch):
    seen, make = [], datasets.Dataset.from_list
    monkeypatch.setattr(datasets.Dataset, "from_list", lambda rows: seen.extend(rows) or make(rows))
    train("--policy", save("qwen3"), "--stage=sft")
    ids, mask = seen[0]["input_ids"], seen[0]["completion_mask"]
    decode = AutoTokenizer.from_pretrained("qwen3").decode
    assert decode(ids[: mask.index(1)]).endswith("</think>\n\n")
    assert "think>" not in decode(ids[mask.index(1) :])


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
@pytest.mark.parametrize("family", FAMILIES)
def test_openrlhfs_prompts_are_read_by_the_policys_own_template(family, system):
    encoder = ChatEncoder(tokenizer_of(*FAMILIES[family][:2]))
    asked = [*system, user("Hi"), {"role": "assistant", "content": "Hello."}, user("Why?")]
    prompt = encoder.render(asked, for_reply=True)
    thought = FAMILIES[family][2] or "{1}"
    query = prompt + thought.format("Hmm.", "Because.") + encoder.tokenizer.eos_token
    found = read_sample(query, prompt, encoder, "item 0")
    if family == "gemma3" and system:  # Its template joins the two.
        asked = [user("Be brief.\n\nHi"), *asked[2:]]
    assert (list(found.prompt), found.text) == (asked, "Because.")


def test_an_unknown_template_is_not_taken_for_a_users_words():
    prompt = "<|START|><|HUMAN|>Hi<|END|><|BOT|>"
    with pytest.raises(AutoRuleError, match="--policy"):
        read_sample(prompt + "Hello", prompt, None, "item 0")


@pytest.mark.parametrize(
    ("name", "roles"), [("Skywork/Skywork-Reward-V2-Qwen3-1.7B", 2), ("other", 3)]
)
def test_a_reward_model_gets_no_system_prompt_against_its_card(name, roles):
    tokenizer = tokenizer_of(*FAMILIES["qwen3"][:2])
    tokenizer.name_or_path = name
    response = Response(({"role": "system", "content": "Be brief."}, user("Hi")), "Hello.")
    inputs, _ = RewardEncoder(tokenizer, AutoConfig.for_model("qwen3"), 512).encode(response)
    text = tokenizer.decode(inputs["input_ids"])
    assert (text.count("<|im_start|>"), "Be brief." in text) == (roles, True)
