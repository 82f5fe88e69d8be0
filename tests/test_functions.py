"""Each command's Python function gives what the command prints, and keeps to its caps."""

from pathlib import Path

import pandas
import pytest
from conftest import BARE_JUDGE, BARE_JUDGE_FLAGS, read_rows, write_rows
from datasets import Dataset
from servers import chat_judge, reasoning_teacher

import autorule as api
from autorule import AutoRuleError, UsageError

RULES = ["The reply says alpha.", "The reply says beta."]
REPLIES = [{"prompt": f"Q{n}", "response": "alpha " * (n % 2) + f"{n}", "id": n} for n in range(40)]
GROUPS = [{"prompt": r["prompt"], "responses": [r["response"], "alpha beta"]} for r in REPLIES]
PAIRS = [{"prompt": r["prompt"], "chosen": r["response"], "rejected": "beta"} for r in REPLIES]
LABELS = [r | {"labels": {RULES[0]: n % 2}} for n, r in enumerate(REPLIES)]
JUDGING = {
    "score_replies": REPLIES, "rank_replies": GROUPS, "review_pairs": PAIRS, "check_judge": LABELS,
    "calibrate_judge": LABELS, "compare_layouts": REPLIES, "select_rules": PAIRS,
    "audit_rules": PAIRS,
}  # fmt: skip


@pytest.fixture
def judge(serve):
    return serve(chat_judge)


@pytest.mark.parametrize("form", [list, Dataset.from_list, pandas.DataFrame])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("score_replies", ["score", "--input"]),
        ("rank_replies", ["rank", "--input"]),
        ("review_pairs", ["data", "review"]),
    ],
)
def test_rows_in_memory_give_the_commands_rows(autorule, judge, rules_file, name, command, form):
    flags = ["--rules", rules_file, "--judge-url", judge.url, *BARE_JUDGE_FLAGS]
    printed = autorule(*command, write_rows("in.jsonl", JUDGING[name]), *flags).rows
    table = getattr(api, name)(RULES, form(JUDGING[name]), judge_url=judge.url)
    assert table.rows == printed
    assert len(table.to_pandas()) == len(printed) == 40


@pytest.mark.parametrize("name", JUDGING)
def test_a_dry_run_calls_and_leaves_nothing_and_a_cap_holds(judge, name):
    function, rows = getattr(api, name), JUDGING[name]
    settings = {"judge_url": judge.url, "overrides": BARE_JUDGE}
    estimate = api.estimate_calls(function, RULES, rows, **settings)
    assert estimate.to_pandas()["calls"].sum() > 5
    assert not judge.requests
    assert not list(Path().iterdir())
    with pytest.raises(AutoRuleError, match="after 5 calls"):
        function(RULES, rows, max_calls=5, **settings)
    assert len(judge.requests) == 5
    with pytest.raises(UsageError, match=r"judge\.price"):
        function(RULES, rows, max_cost=1, **settings)


def test_a_dry_run_loads_no_weights_and_saves_no_placeholder(
    monkeypatch, entailment_model, cross_encoder
):
    arguments = {"judge": entailment_model, "reward_model": cross_encoder, "out": "run"}
    with monkeypatch.context() as patch:
        patch.setattr("transformers.PreTrainedModel.from_pretrained", None)
        assert api.estimate_calls(api.audit_rules, RULES, PAIRS, **arguments).steps
    assert not Path("run").exists()
    api.audit_rules(RULES, PAIRS, **arguments)
    chosen = [row["chosen"]["probabilities"] for row in read_rows("run/audit/verdicts.jsonl")]
    assert 0.75 not in {each for row in chosen for each in row.values()}
    again = api.estimate_calls(api.audit_rules, RULES, PAIRS, **arguments | {"out": None})
    assert [step.name for step in again.steps] == ["start-up check"]


def test_refinement_is_counted_too(judge, serve):
    teacher = serve(reasoning_teacher)
    overrides = {"select.refine": 1, "teacher.url": teacher.url, "extract.pairs": 4}
    estimate = api.estimate_calls(
        api.select_rules, RULES, PAIRS, judge_url=judge.url, overrides=overrides
    )
    calls = {step.name: step.calls for step in estimate.steps}
    assert (calls["reason"], calls["extract"]) == (4, 4)
    assert calls.keys() >= {"select", "find mistakes", "merge", "test"}
    assert not judge.requests + teacher.requests


def test_caps_hold_for_extraction_and_for_a_reward_in_use(serve, judge):
    teacher = serve(reasoning_teacher)
    with pytest.raises(AutoRuleError, match="after 3 calls"):
        api.extract_rules(PAIRS, teacher_url=teacher.url, max_calls=3)
    exact = [api.Rule(text="Short.", check={"max_words": 9})]
    reward = api.Reward.from_rules(exact, judge_url=judge.url, overrides=BARE_JUDGE, max_calls=3)
    with pytest.raises(AutoRuleError, match="after 3 calls"):
        reward.score(["Q", "R"], ["a", "b"], [RULES, RULES])
    assert len(teacher.requests) == len(judge.requests) == 3


def test_a_judge_is_checked_and_distilled(judge, cross_encoder):
    table = api.check_judge(RULES[:1], LABELS, judge_url=judge.url).to_pandas()
    assert table[["auc", "verdict"]].values.tolist() == [[1, "trust it"]]
    quick = {"distill.epochs": 0, "dtype": "float32"}
    result = api.distill_judge(RULES[:1], LABELS, out="small", base=cross_encoder, overrides=quick)
    assert result.to_pandas()["source"].tolist() == ["labels"] * 2
    assert api.check_judge(RULES[:1], LABELS, judge=str(result.path)).mean.auc.value > 0.8


def test_pairs_in_memory_are_trained_on_and_evaluated(tiny_config):
    given = {"config": tiny_config, "overrides": {"reward.relative_length": 1}, "out": "run"}
    plan = api.plan_training(RULES, PAIRS, **given)
    assert (plan.stats["grpo"].steps, plan.problems) == (2, [])
    assert not Path("run").exists()

    trained = api.train_policy(RULES, PAIRS, **given)
    assert trained.model == Path("run/grpo/model")
    assert trained.to_pandas()["step"].tolist() == [1, 2]
    result = api.evaluate_policy(pairs=PAIRS, out=trained.run)
    assert result.to_pandas()["policy"].tolist() == ["before", "after"]
    assert len(result.replies) == 2 * result.prompts
    assert RULES[0] in api.write_report(trained.run).read_text()
    assert api.win_rate("run/eval/judgments.jsonl")["n"] == result.prompts
    with pytest.raises(UsageError, match="no training stage 'ppo'"):
        api.train_policy(stage="ppo", out="run")


def test_pairs_are_inspected_and_exported():
    found = api.inspect_pairs(PAIRS)
    assert found.pairs == 40
    assert len(api.export_pairs(PAIRS, split="test")) == found.splits["test"] > 0
