"""Rules for one prompt."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from conftest import BARE_JUDGE, BARE_JUDGE_FLAGS, RULES_ALONE, read_rows, write_rows
from fastapi.testclient import TestClient
from servers import chat_judge, chat_reply

from autorule import Reward, UsageError, audit_rules, compute_score
from autorule.integrations.batcher import Batcher
from autorule.integrations.server import build_app

GOOD, BAD = "The reply says gamma.", "The reply says delta."
WEIGHED = [{"text": GOOD, "weight": 2}, {"text": BAD, "weight": -1}]
REPLY = "alpha gamma delta"  # With the shared rules: (1 + 2 - 1) / (1 + 1 + 2).


@pytest.fixture
def score(autorule, serve):
    def run(file, *flags, expect=0):
        judge = ["--judge-url", serve(chat_judge).url, *BARE_JUDGE_FLAGS]
        return autorule("score", "--input", file, *judge, *flags, expect=expect)

    return run


def rows_with(*checklists):
    rows = [{"prompt": "Hi", "response": REPLY, "Own Rules": each} for each in checklists]
    return write_rows("in.jsonl", rows)


def test_each_way_to_write_one_scores_alike(score, rules_file):
    weighed = [
        WEIGHED,
        json.dumps(WEIGHED),
        repr(WEIGHED),
        {GOOD: 2, BAD: -1},
        [[GOOD, "2"], [BAD, "\u22121,0"], ["Ignored.", 0]],
        {"text": [GOOD, BAD], "weight": [2, -1]},
        [{"Criterion": GOOD, "points": 2, "tags": []}, {"criterion": BAD, "points": -1}],
        [
            {"text": GOOD, "weight": 2, "kind": None},
            {"text": BAD, "weight": None, "kind": "penalty"},
        ],
    ]
    plain = [[GOOD, BAD], f"- {GOOD}\n\n- {BAD}", [GOOD, "", None, BAD, GOOD]]
    file = rows_with(*weighed, *plain, GOOD, None, [], "")
    rows = score(file, "--rules", rules_file, "--map=rules=own_rules").rows
    assert [row["score"] for row in rows] == [0.5] * 8 + [0.75] * 3 + [2 / 3] + [0.5] * 3
    assert [len(row["verdicts"]) for row in rows] == [4] * 11 + [3] + [2] * 3
    assert {len(row["verdicts"]) for row in score(file, "--rules", rules_file).rows} == {2}


def test_a_sheet_needs_no_shared_rules(score):
    with open("in.csv", "w", newline="") as file:
        csv.writer(file).writerows([["Q", "A", "Checks"], ["Hi", "gamma", f"1. {GOOD}\n2. {BAD}"]])
    (row,) = score("in.csv", "--map=prompt=Q,response=A,rules=Checks").rows
    assert (row["score"], list(row["verdicts"].values())) == (0.5, [1, 0])


@pytest.mark.parametrize(
    ("checklist", "message"),
    [
        (7, "expected a list of rules"),
        ([{"text": GOOD, "wieght": 2}], "Did you mean 'weight'?"),
        ([{"text": GOOD, "weight": "high"}], "is not a number"),
        ([{"weight": 2}], "text"),
        ([[GOOD, 1], [GOOD, 2]], "in two forms"),
        ([f"Rule {n}" for n in range(201)], "200 rules at most"),
    ],
)
def test_a_bad_one_is_refused_by_its_line(score, rules_file, checklist, message):
    flags = ["--rules", rules_file, "--map=rules=own rules"]
    error = score(rows_with([], checklist), *flags, expect=2).err
    assert message in error
    assert "line 2" in error


def test_a_column_that_is_not_there_is_refused(score, autorule, rules_file):
    assert "no row" in score(rows_with([]), "--rules", rules_file, "--map=rules=x", expect=2).err
    assert "no row" in autorule("data", "inspect", "helpdesk", "--map=rules=x", expect=2).err


def test_other_trainers_pass_it_as_a_column(serve, rules_file):
    config = {"rules": rules_file, "judge": {"url": serve(chat_judge).url}}
    Path("plain.yaml").write_text(json.dumps(config))
    Path("own.yaml").write_text(json.dumps({**config, "data": {"map": {"rules": "own"}}}))
    reward = Reward.from_config("own.yaml")
    replies, own = ["alpha gamma"] * 2, [[[GOOD, 2]], []]
    expected = [10 * 3 / 4 - 7.5, 10 / 2 - 7.5]

    assert reward(prompts=["Hi"] * 2, completions=replies, own=own) == expected
    body = {"prompts": ["Hi"] * 2, "responses": replies, "rules": own}
    served = TestClient(build_app(Batcher(reward), "", None)).post("/v1/score", json=body).json()
    assert [row["reward"] for row in served["rows"]] == expected
    info = {"prompt": "Hi", "own": np.array([{"text": GOOD, "weight": 2}])}
    path = str(Path("own.yaml").absolute())
    assert compute_score("x", replies[0], None, info, config=path)["score"] == expected[0]

    with pytest.raises(UsageError, match="which the data set lacks"):
        reward(prompts=["Hi"] * 2, completions=replies)
    unnamed = Reward.from_config("plain.yaml")
    assert unnamed(prompts=["Hi"] * 2, completions=replies, rules=own) == [expected[1]] * 2


def pairs(weight=1):
    return [
        {"prompt": f"Q{n}", "chosen": f"w{n}", "rejected": "no", "own": [[f"It says w{n}", weight]]}
        for n in range(60)
    ]


def test_the_audit_counts_it(serve, rules_file):
    url = serve(chat_judge).url
    for columns, accuracy in (({}, 0.5), ({"rules": "own"}, 1)):
        settings = {**BARE_JUDGE, "data.map": columns, "audit.probe_prompts": 0}
        audit = audit_rules(rules_file, pairs(), judge_url=url, overrides=settings)
        assert audit.accuracy == accuracy


def test_training_judges_it_though_no_shared_rule_needs_a_model(autorule, tiny_config, serve):
    Path("exact.yaml").write_text("rules: [{text: Never., check: {min_words: 99}}]")
    server = serve(lambda _: chat_reply("Yes"))
    command = [
        "train", "--config", tiny_config, "--rules=exact.yaml", "--dataset=pairs.jsonl",
        "--out=run",
        "--map=rules=own", "--judge-url", server.url, *BARE_JUDGE_FLAGS, *RULES_ALONE,
    ]  # fmt: skip
    write_rows("pairs.jsonl", pairs(weight=3))
    autorule(*command)
    assert read_rows("run/grpo/metrics.jsonl")[0]["reward/rule_mean"] == 0.75
    autorule("eval", "--out=run")
    assert {row["score"] for row in read_rows("run/eval/outputs.jsonl")} <= {0, 0.75}
    assert {len(row["verdicts"]) for row in read_rows("run/eval/outputs.jsonl")} == {2}
    exported = autorule("data", "export", "pairs.jsonl", "--map=rules=own").rows
    assert exported[0]["rules"][0]["weight"] == 3

    write_rows("pairs.jsonl", pairs(weight=4))
    assert "checklists" in autorule(*command, expect=2).err
