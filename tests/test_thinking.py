"""Only a reply's answer is scored, unless its thinking is asked for."""

from pathlib import Path

import pytest
import servers
import tiny
from conftest import BARE_JUDGE, RULES_ALONE, assistant, read_json, read_rows, sets, write_rows
from transformers import AutoTokenizer

from autorule import Reward

THANKS = {"text": "The reply says thank."}
CHECKED = {**THANKS, "check": {"contains": "thank"}}
REPLIES = [
    ("<think>I could thank them, but I will not.</think>It is.", 0),
    ("<think>I could thank them, and then", 0),
    ("<think>Be polite.</think>I thank you, it is.", 1),
    ("The template opened this. Shall I thank them?\n</think>\n\nIt is.", 0),
    ("<think>They wrote `</think>`. Shall I thank them?</think>It is.", 0),
    ("I thank you. Models write <think> and then </think> around their thoughts.", 1),
    ('I thank you. The tag "</think>" closes it.', 1),
    ([{**assistant("It is."), "reasoning_content": "Shall I thank them?"}], 0),
    ([{"role": "assistant", "reasoning_content": "I could thank them, and then"}], 0),
]


@pytest.mark.parametrize("rule", [THANKS, CHECKED], ids=["judged", "checked"])
@pytest.mark.parametrize("include_thinking", [False, True])
def test_rules_see_the_answer_alone(serve, rule, include_thinking):
    Path("rules.json").write_text(str([rule]).replace("'", '"'))
    settings = {"rules": "rules.json", "reward.include_thinking": include_thinking}
    judge = {"judge.url": serve(servers.chat_judge).url, **BARE_JUDGE}
    reward = Reward.from_config(overrides=settings | judge)
    rows = reward.score(["Is it done?"] * len(REPLIES), [reply for reply, _ in REPLIES])
    assert [row["score"] for row in rows] == [include_thinking or met for _, met in REPLIES]


@pytest.mark.parametrize("include_thinking", [False, True])
def test_the_reward_model_sees_the_answer_alone(reward_config, include_thinking):
    reward = Reward.from_config(reward_config, {"reward.include_thinking": include_thinking})
    plain, thoughtful = reward(["Hi"] * 2, ["It is.", "<think>Let me see.</think>It is."])
    assert (plain != pytest.approx(thoughtful, abs=1e-5)) == include_thinking


def test_a_reward_model_is_trained_and_standardised_on_answers(train):
    def calibration(name, thinking):
        rows = [
            {"prompt": f"Q{n}", "chosen": f"{thinking}Yes {n}.", "rejected": f"{thinking}No {n}."}
            for n in range(40)
        ]
        data = ["--dataset", write_rows(f"{name}.jsonl", rows), *sets(sft__enabled=False)]
        train(*data, "--stage=rm", out=name)
        return read_json(f"{name}/rm/calibration.json")["chosen_quantiles"]

    assert calibration("plain", "") == pytest.approx(calibration("thinks", "<think>Hm.</think>"))


def test_a_rollout_cut_inside_a_block_that_the_template_opened_earns_nothing(train, rules_file):
    tokenizer = tiny.chat_tokenizer()
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
    policy = tiny.save("thinker", tokenizer, "llama")
    assert "<think>" in AutoTokenizer.from_pretrained(policy).chat_template
    Path("any.yaml").write_text("- {text: The reply has text., check: {min_chars: 1}}")

    def rule_mean(include_thinking):
        setting, out = sets(reward__include_thinking=include_thinking), str(include_thinking)
        train("--policy", policy, "--rules=any.yaml", *RULES_ALONE, *setting, out=out)
        return read_rows(f"{out}/grpo/metrics.jsonl")[0]["reward/rule_mean"]

    assert (rule_mean(False), rule_mean(True)) == (0, 1)
