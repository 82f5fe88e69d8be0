"""What GRPO notices, and what it does with its periodic samples."""

from pathlib import Path

import pytest
from conftest import BARE_JUDGE_FLAGS, RULES_ALONE, read_rows, same_weights, sets, user
from servers import chat_reply, likes_e
from transformers import TrainerCallback

from autorule import Rule, RuleSet
from autorule.core.config import RewardConfig
from autorule.core.conversation import Response
from autorule.training import monitor

RULES = RuleSet(name="r", rules=[Rule(id="ask", text="The reply asks the user a question.")])
STEADY = {
    "reward/rule_mean": 0.4, "reward/model": 0.0, "rules/ask": 0.4, "gaming/echo": 0.0,
    "gaming/repeats": 0.0, "gaming/on_prompt": 0.9, "completions/mean_length": 30,
    "completions/clipped_ratio": 0.0, "frac_reward_zero_std": 0.1,
}  # fmt: skip


@pytest.mark.parametrize(
    ("later", "kinds"),
    [
        ({"reward/rule_mean": 0.9, "reward/model": 0.5}, set()),
        ({"reward/model": -1}, set()),
        ({"reward/rule_mean": 0.9, "reward/model": -1}, {"reward_model"}),
        ({"reward/rule_mean": 0.9, "gaming/on_prompt": 0.3}, {"off_prompt"}),
        ({"reward/rule_mean": 0.9, "completions/clipped_ratio": 0.9}, {"endless", "cut"}),
        ({"gaming/echo": 0.5}, {"echo"}),
        ({"gaming/repeats": 0.5}, {"repeats"}),
        ({"completions/mean_length": 60}, {"length"}),
        ({"completions/mean_length": 10}, {"length"}),
        ({"completions/clipped_ratio": 0.4}, {"cut"}),
        ({"frac_reward_zero_std": 0.8}, {"no_signal"}),
        ({"rules/ask": 1.0}, {"saturated/ask"}),
    ],
)
def test_each_trouble_has_its_warning(later, kinds):
    assert (
        monitor.findings([STEADY] * 10 + [STEADY | later] * 10, RULES, RewardConfig()).keys()
        == kinds
    )


def test_one_odd_step_is_no_trend():
    assert not monitor.findings(
        [STEADY] * 19 + [STEADY | {"completions/mean_length": 200}], RULES, RewardConfig()
    )


def test_signs_in_a_rollout():
    replies = {
        "Reset my router?": ["Unplug the router.", "Sorry about that, truly."],
        "Renew my passport?": ["This asks the user a question.", "Sorry about that, truly."],
    }
    responses = [Response((user(p),), text) for p, texts in replies.items() for text in texts]
    expected = {"gaming/echo": 1 / 4, "gaming/repeats": 2 / 4, "gaming/on_prompt": 1 / 4}
    assert monitor.signs(responses, RULES) == expected


def test_a_run_warns_once_and_tells_its_loggers_the_judges_share(train, serve, monkeypatch):
    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            reported.append(dict(logs))

    reported = []
    monkeypatch.setattr(
        "transformers.integrations.integration_utils.INTEGRATION_TO_CALLBACK", {"mine": Logger}
    )
    flags = sets(grpo__trainer={"max_steps": 12, "report_to": "mine"})
    result = train("--judge-url", serve(lambda _: chat_reply("Yes")).url, *RULES_ALONE, *flags)

    assert result.err.count("of groups have no signal") == 1
    assert {"no_signal", "cut"} <= {row["kind"] for row in read_rows("run/grpo/warnings.jsonl")}
    shares = [row["judge/time_share"] for row in read_rows("run/grpo/metrics.jsonl")]
    assert all(0 < share < 1 for share in shares)
    assert shares == [row["judge/time_share"] for row in reported[:12]]


def report(autorule, run="run"):
    autorule("report", run)
    return Path(run, "report.html").read_text()


def test_the_second_judge_picks_the_best_checkpoint_and_stops_early(train, autorule, serve):
    def likes_only_step_two(body):
        return chat_reply("Yes" if len(list(samples.glob("*.jsonl"))) == 1 else "No")

    samples = Path("run/grpo/samples").absolute()
    second = {"url": serve(likes_only_step_two).url, "cache": False, "startup_check": False}
    monitor = {"every": 1, "prompts": 3, "keep_best": True, "patience": 2}
    flags = sets(second_judge=second, grpo__monitor=monitor, grpo__trainer__max_steps=20)
    result = train("--judge-url", serve(likes_e).url, *RULES_ALONE, *BARE_JUDGE_FLAGS, *flags)

    assert "Stopping at step 4" in result.err
    assert "Kept the weights of step 2" in result.err
    assert (
        "after 4 of 20 steps, because its samples no longer beat their best "
        "(grpo.monitor.patience). The weights are those of step 2,"
    ) in report(autorule)
    assert "after 2 steps of GRPO" in Path("run/grpo/model/README.md").read_text()
    assert [row["score"] for row in read_rows(samples / "step-2.jsonl")] == [1, 1, 1]
    assert same_weights("run/grpo/model", "run/grpo/checkpoints/checkpoint-2")
    assert not same_weights("run/grpo/model", "run/grpo/checkpoints/checkpoint-4")
    log = read_rows("run/grpo/metrics.jsonl")
    assert [row["eval_monitor/score"] for row in log if "eval_runtime" in row] == [
        -7.5,
        2.5,
        -7.5,
        -7.5,
    ]
