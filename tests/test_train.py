import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import yaml
from conftest import (
    RULES_ALONE,
    free_port,
    read_json,
    read_rows,
    same_weights,
    sets,
    write_rows,
)
from peft import PeftModel
from servers import likes_e, reasoning_teacher
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from autorule import RuleSet

LORA = {"rank": 2, "alpha": 4}


def test_run_goes_from_pairs_to_a_policy_and_then_skips_everything(autorule, tiny_config, serve):
    teacher = serve(reasoning_teacher)
    command = ["run", "--config", tiny_config, *sets(teacher__url=teacher.url, reward__floor=0.3)]
    first = autorule(*command)

    for text in (
        "The reply thanks the user.",
        "Kept",
        "Pair accuracy",
        "Before:",
        "After:",
        "Reward model accuracy on 8",
    ):
        assert text in first.out
    assert not same_weights("runs/tiny/sft/model", "runs/tiny/grpo/model")
    step = read_rows("runs/tiny/grpo/metrics.jsonl")[0]
    rule_metrics = {
        f"rules/{rule.id}" for rule in RuleSet.load("runs/tiny/select/rules.yaml").rules
    }
    assert step.keys() >= rule_metrics | {
        "reward/model", "reward/rule_mean", "reward/above_floor", "completions/mean_length",
        "kl", "frac_reward_zero_std",
    }  # fmt: skip
    assert not list(Path("runs/tiny").glob("*/model/*.bin"))

    second = autorule(*command)
    assert second.err.count("already finished") == 7
    assert second.out == first.out
    assert (
        "reward.alpha: default -> 5.0" in autorule(*command, *sets(reward__alpha=5), expect=2).err
    )

    # A run's config gives that run's reward, wherever the run has moved.
    shutil.move("runs/tiny", "moved")
    scored = autorule(
        "score", "--config", "moved/config.yaml", "--input", "moved/eval/outputs.jsonl"
    )
    stored = read_rows("moved/eval/outputs.jsonl")
    assert [row["reward"] for row in scored.rows] == pytest.approx(
        [r["reward"] for r in stored], abs=1e-3
    )


def test_grpo_learns_what_the_rules_reward(train, serve):
    trainer = {"max_steps": 30, "per_device_train_batch_size": 16, "num_generations": 8, "beta": 0}
    settings = sets(grpo__trainer=trainer | {"learning_rate": 0.01})
    train("--judge-url", serve(likes_e).url, *RULES_ALONE, *settings)
    rates = [
        row["reward/rule_mean"] for row in read_rows("run/grpo/metrics.jsonl") if "loss" in row
    ]
    assert np.mean(rates[-5:]) > np.mean(rates[:3]) + 0.25


def test_the_reward_model_learns_the_preference(train):
    rows = [{"prompt": f"Q{n}", "chosen": "Thank you.", "rejected": "Go away."} for n in range(60)]
    flipped = [{**row, "chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    for name, pairs in {"polite": rows, "rude": flipped}.items():
        dataset = write_rows(f"{name}.jsonl", pairs)
        train("--stage", "rm", "--dataset", dataset, *sets(rm__trainer__max_steps=12), out=name)
        assert read_json(f"{name}/rm/metrics.json")["accuracy"]["value"] == 1


def test_extract_and_train_chain_as_typed(
    autorule, serve, chat_model, cross_encoder, entailment_model
):
    def row(n):
        chosen, rejected = (
            [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": reply}]
            for reply in ("I thank you.", "No.")
        )
        return {"prompt": f"Q{n}", "chosen": chosen, "rejected": rejected}

    # `datasets` looks for a folder of this name before it asks the Hub.
    write_rows("HuggingFaceH4/ultrafeedback_binarized/train.jsonl", map(row, range(60)))
    local = sets(device="cpu", data__filter_tokenizer=chat_model)
    extract = [
        "extract",
        "--dataset",
        "ultrafeedback",
        "--teacher-url",
        serve(reasoning_teacher).url,
    ]
    autorule(*extract, *local)
    autorule(*extract, *local, *sets(extract__source="explanation"))

    short = {f"{stage}__trainer__max_steps": 1 for stage in ("sft", "rm", "grpo")}
    models = ["--policy", chat_model, "--judge", entailment_model, *sets(rm__base=cross_encoder)]
    models += sets(judge__startup_check=False)
    result = autorule("train", "--config", "grpo.yaml", *local, *models, *sets(**short))

    assert "rules/ultrafeedback/v2.yaml" in result.err
    assert yaml.safe_load(Path("runs/grpo/config.yaml").read_text())["rules"].endswith("v2.yaml")
    assert RuleSet.load("runs/grpo/grpo/rules.yaml") == RuleSet.load("rules/ultrafeedback/v2.yaml")
    assert result.out == "runs/grpo/grpo/model\n"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lora_results_load_with_plain_transformers_and_peft(train, dtype):
    train(*sets(sft__lora=LORA, rm__lora=LORA, grpo__lora=LORA, rm__base=None, dtype=dtype))

    tokens = torch.tensor([[5, 6, 7, 8]])
    kinds = {
        "grpo": (AutoModelForCausalLM, {}),
        "rm": (AutoModelForSequenceClassification, {"num_labels": 1}),
    }
    for stage, (kind, options) in kinds.items():
        base = kind.from_pretrained("run/sft/model", **options)
        untrained = base(tokens).logits
        adapted = PeftModel.from_pretrained(base, f"run/{stage}/adapter")(tokens).logits
        assert torch.allclose(
            kind.from_pretrained(f"run/{stage}/model")(tokens).logits, adapted, atol=1e-4
        )
        assert not torch.allclose(untrained, adapted, atol=1e-4)


@pytest.mark.parametrize(("lora", "tied"), [(None, False), (LORA, False), (LORA, True)])
def test_a_base_model_gets_a_chat_template_that_later_stages_inherit(train, lora, tied):
    base = tiny.save("base", tiny.base_tokenizer(), "llama", tie_word_embeddings=tied)
    train("--policy", base, *sets(sft__lora=lora, rm__base=None))

    for stage in ("sft", "rm", "grpo"):
        tokenizer = AutoTokenizer.from_pretrained(f"run/{stage}/model")
        assert (tokenizer.eos_token, tokenizer.pad_token) == ("<|im_end|>", "<|pad|>")
        text = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        assert text == "<|im_start|>user\nHi<|im_end|>\n"
    model = AutoModelForCausalLM.from_pretrained("run/sft/model")
    assert tokenizer.eos_token_id in np.ravel(model.generation_config.eos_token_id)
    # New rows start out all but equal, so training must have moved the end-of-turn one.
    head = model.get_output_embeddings().weight
    assert (head[tokenizer.eos_token_id] - head[tokenizer.pad_token_id]).abs().max() > 5e-4


def test_grpo_takes_prompts_alone_with_ready_models(train, cross_encoder):
    prompts = [{"prompt": f"Question {n}"} for n in range(30)] + [{"prompt": "long " * 2000}]
    dataset = write_rows("prompts.jsonl", prompts)
    everything = sets(data__select_share=0, data__test_share=0)
    result = train(
        "--stage", "grpo", "--dataset", dataset, "--reward-model", cross_encoder, *everything
    )

    counts = read_json("run/grpo/stage.json")["counts"]
    assert (counts["prompts"], counts["dropped"]) == (30, 1)
    assert "standardised on the policy's own replies" in result.err
    assert read_json("run/rm/calibration.json")["std"] != 1
    assert abs(read_rows("run/grpo/metrics.jsonl")[0]["reward/model"]) < 2
    assert not Path("run/sft").exists()


def test_token_limits_count_their_cuts_and_drops(train):
    long = "word " * 200
    texts = [("Q1", "Fine."), ("Q2", long), (long, "Fine.")]
    rows = [{"prompt": prompt, "chosen": reply, "rejected": "No."} for prompt, reply in texts]
    limits = sets(
        sft__max_tokens=64, reward_model__max_tokens=64, data__select_share=0, data__test_share=0
    )
    for stage in ("sft", "rm"):
        train("--stage", stage, "--dataset", write_rows("pairs.jsonl", rows), *limits)
    assert read_json("run/sft/stage.json")["counts"] == {"rows": 2, "cut": 1, "dropped": 1}
    assert read_json("run/rm/stage.json")["counts"] == {"rows": 3, "cut": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (sets(grpo__trainer__lerning_rate=1), "Did you mean 'learning_rate'?"),
        (sets(grpo__trainer__learning_rate="fast"), "takes a value like"),
        (sets(grpo__trainer__num_generations=3), "divisible"),
        (sets(rm__trainer__output_dir="x"), "Use --out"),
        (["--stage", "grpo"], "has no reward model yet"),
        (["--policy", "./nowhere"], "No model folder at ./nowhere"),
    ],
)
def test_mistakes_are_caught_before_any_stage_runs(train, arguments, message):
    assert message in train(*arguments, expect=2).err
    assert not Path("run/sft").exists()


def test_a_dead_judge_is_caught_before_any_stage_runs(train):
    assert (
        "Cannot reach" in train("--judge-url", f"http://127.0.0.1:{free_port()}/v1", expect=1).err
    )
    assert not Path("run/sft").exists()


def test_training_without_rules_says_how_to_get_them(autorule, tiny_config):
    result = autorule("train", "--config", tiny_config, expect=2)
    assert "autorule extract --dataset helpdesk" in result.err


def test_a_truncated_reply_gets_no_credit(autorule, tiny_config):
    Path("any.yaml").write_text("rules: [{text: It speaks., check: {min_chars: 0}}]")
    flags = [*RULES_ALONE, *sets(reward__credit_truncated=False, grpo__trainer__max_steps=1)]
    limit = sets(grpo__trainer__max_completion_length=1)
    autorule("train", "--config", tiny_config, "--rules=any.yaml", "--out=run", *flags, *limit)
    (step,) = read_rows("run/grpo/metrics.jsonl")
    assert step["reward/rule_mean"] > 0
    assert step["reward"] == -7.5


def test_sft_takes_a_named_template_and_lora_on_the_last_layers(train, chat_model):
    Path("own.jinja").write_text("{% for m in messages %}{{ m.content }}|{% endfor %}")
    own = sets(sft__chat_template="own.jinja", sft__lora={**LORA, "last_layers": 1})
    train("--stage=sft", *own)
    assert AutoTokenizer.from_pretrained("run/sft/model").chat_template.endswith("|{% endfor %}")
    before, after = map(AutoModelForCausalLM.from_pretrained, (chat_model, "run/sft/model"))
    same = [
        torch.equal(a.mlp.up_proj.weight, b.mlp.up_proj.weight)
        for a, b in zip(before.model.layers, after.model.layers, strict=True)
    ]
    assert same == [True] * max(1, len(same) - 1) + [False]

    Path("own.jinja").write_text("{% for m in messages %}{{ m.content }}/{% endfor %}")
    assert "chat_template" in train("--stage=sft", *own, expect=2).err
