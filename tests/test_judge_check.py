"""Measuring a judge against labels, fitting its thresholds, and what `score` says of it."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import servers
from conftest import BARE_JUDGE_FLAGS, write_rows
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import metrics

from autorule import RuleSet
from autorule.judge.agreement import agreements, best_threshold
from autorule.judge.backends.statements import Statement
from autorule.judge.labels import Labels

RULES = [
    {"id": "alpha", "text": "The reply says alpha."},
    {"id": "says-beta", "text": "The reply says beta."},
]


def labelled(count=24):
    rows = []
    for n in range(count):
        labels = {"alpha": n % 2, "says-beta": n // 2 % 2}
        reply = f"Reply {n}{' alpha' * labels['alpha']}{' beta' * labels['says-beta']}"
        rows.append({"prompt": f"Question {n // 2}?", "response": reply, "labels": labels})
    return rows


@pytest.fixture(autouse=True)
def files(empty_directory):
    Path("rules.json").write_text(json.dumps(RULES))
    write_rows("labels.jsonl", labelled())


@pytest.fixture
def judge(autorule):
    def run(command, *arguments, expect=0):
        files = ["--rules=rules.json", "--labels=labels.jsonl", *BARE_JUDGE_FLAGS]
        return autorule("judge", command, *files, *arguments, expect=expect)

    return run


def timid(body):
    """Ranks every reply rightly, and passes none."""
    yes = 0.3 if servers.meets(servers.last_message(body)) else 0.1
    reply = servers.chat_reply("No")
    top = [{"token": t, "logprob": math.log(p)} for t, p in (("Yes", yes), ("No", 1 - yes))]
    reply["choices"][0]["logprobs"] = {"content": [{"token": "No", "top_logprobs": top}]}
    return reply


def test_judges_are_compared_and_each_gets_its_verdict(judge, serve):
    scripts = (servers.chat_judge, timid, lambda body: servers.chat_reply("Yes"))
    judges = [f"--judge={serve(script).url}" for script in scripts]
    result = judge("check", *judges, "--json")
    report = json.loads(result.out)
    assert (report["auc"], report["balanced_accuracy"]) == pytest.approx((1, 1))
    assert report["intervals"]["auc"][0] < 0.99
    assert report["seconds_per_reply"] > 0
    found = [each["rules"]["alpha"] for each in report["judges"]]
    assert [each["verdict"] for each in found] == ["trust it", "calibrate it", "change the judge"]
    assert [each["auc"] for each in found] == pytest.approx([1, 1, 0.5])
    assert "never passes" in result.err
    assert "always passes" in result.err

    text = judge("check", *judges).out
    assert "labels.jsonl, line 2: label 1, judge 0.300" in text
    assert "2 of 2" in text
    assert "0 of 2" in text


def test_a_failed_verdict_is_no_disagreement(judge, serve):
    def script(body):
        is_odd = "Reply 3 " in servers.last_message(body)
        return servers.chat_reply("Perhaps") if is_odd else servers.chat_judge(body)

    report = json.loads(judge("check", "--judge-url", serve(script).url, "--json").out)
    assert report["balanced_accuracy"] == pytest.approx(1)
    assert (report["rules"]["alpha"]["missing"], report["rules"]["alpha"]["n"]) == (1, 23)


def test_calibration_writes_a_child_that_the_judge_then_passes(judge, serve):
    url = f"--judge-url={serve(timid).url}"
    judge("calibrate", url, "--out=v2.yaml")
    parent, child = RuleSet.load("rules.json"), RuleSet.load("v2.yaml")
    assert (child.parent, child.version) == (parent.hash, 2)
    assert all(0.1 < rule.threshold < 0.3 and rule.pass_rate == 0.5 for rule in child.rules)
    report = json.loads(judge("check", url, "--rules=v2.yaml", "--json").out)
    assert report["balanced_accuracy"] == pytest.approx(1)
    assert "never rewritten" in judge("calibrate", url, "--out=v2.yaml", expect=2).err


def test_calibration_keeps_thresholds_that_it_cannot_better(judge, serve):
    judge("calibrate", f"--judge-url={serve(servers.chat_judge).url}", "--out=v2.yaml")
    assert RuleSet.load("v2.yaml").hash == RuleSet.load("rules.json").hash


@pytest.mark.parametrize("command", ["check", "calibrate", "distill"])
@pytest.mark.parametrize(
    ("labels", "count", "message"),
    [
        ({"alpah": 1}, 24, "unknown rule id 'alpah'; the rule file has no such rule. Did you"),
        ({"alpha": 1, "says-beta": 0}, 24, "alpha has one class only"),
        ({"alpha": 1}, 3, "too few labelled rows: 3"),
        ({"alpha": 4}, 24, "line 1: alpha is 4"),
        ({"alpha": None}, 24, "holds no label"),
    ],
)
def test_bad_labels_are_refused_before_any_model_loads(judge, command, labels, count, message):
    write_rows("labels.jsonl", [row | {"labels": labels} for row in labelled(count)])
    out = [] if command == "check" else ["--out=out.yaml"]
    assert message in judge(command, *out, expect=2).err


@pytest.mark.parametrize("kind", [",", ";", "\t", "xlsx"])
@pytest.mark.parametrize("words", [("0", "1"), ("FALSE", "TRUE"), ("no", "Yes"), ("0,0", "1,0")])
def test_a_sheet_gives_the_labels_of_a_clean_file(kind, words):
    rows = labelled()
    rows[0]["labels"]["alpha"] = None
    table = [["My labels"], [], ["Prompt", "RESPONSE", "Alpha ", "Says Beta"]]
    for row in rows:
        cells = ["" if value is None else words[value] for value in row["labels"].values()]
        table += [[row["prompt"], row["response"], *cells], []]
    path = Path("sheet.xlsx" if kind == "xlsx" else "sheet.csv")
    if kind == "xlsx":
        book = openpyxl.Workbook()
        for cells in table:
            book.active.append(cells)
        book.save(path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=kind).writerows(table)
    rules = RuleSet.load("rules.json")
    clean, sheet = (Labels.read(Path(f), rules) for f in (write_rows("clean.jsonl", rows), path))
    assert sheet.responses == clean.responses
    np.testing.assert_array_equal(sheet.values, clean.values)


@given(st.lists(st.tuples(st.integers(0, 8), st.booleans()), min_size=2, max_size=30))
def test_the_measures_and_the_best_threshold_are_right(rows):
    scores, truth = np.array(rows, dtype=float).T
    assume(len(set(truth)) == 2)
    scores /= 8
    passed = (scores > 0.5).astype(float)
    _, found = agreements(scores[:, None], passed[:, None], truth[:, None], np.arange(len(rows)))
    assert found.auc.value == pytest.approx(metrics.roc_auc_score(truth, scores))
    assert found.kappa.value == pytest.approx(metrics.cohen_kappa_score(truth, passed))

    def balanced(cut):
        return (np.mean(scores[truth == 1] > cut) + np.mean(scores[truth == 0] <= cut)) / 2

    assert found.balanced_accuracy.value == pytest.approx(balanced(0.5))
    threshold = best_threshold(scores, truth)
    assert balanced(threshold or 1) == pytest.approx(max(map(balanced, scores)))


def test_score_gives_probabilities_and_reasons_and_can_reward_probabilities(autorule, serve):
    def script(body):
        if "Say why" not in (asked := servers.last_message(body)):
            return timid(body)
        return servers.chat_reply(f"About: {servers.between(asked, 'rule').strip()}")

    write_rows("one.jsonl", labelled()[1:2])
    command = ["score", "--rules=rules.json", "--input=one.jsonl", *BARE_JUDGE_FLAGS]
    command.append(f"--judge-url={serve(script).url}")
    plain = {
        "labels": labelled()[1]["labels"],
        "score": 0,
        "verdicts": {"alpha": 0, "says-beta": 0},
    }
    assert autorule(*command).rows == [plain]
    (row,) = autorule(*command, "--probabilities", "--explain").rows
    assert row["probabilities"] == pytest.approx({"alpha": 0.3, "says-beta": 0.1})
    assert row["reasons"] == {rule["id"]: f"About: {rule['text']}" for rule in RULES}
    (row,) = autorule(*command, "--set=reward.probabilities=true").rows
    assert row["score"] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("rule", "asked"),
    [
        ("The reply does not apologise.", "The reply does apologise."),
        ("The response shouldn\u2019t be rude.", "The reply is rude."),
        ("Never mention prices.", "The reply does mention prices."),
        ("The reply never swears.", "The reply swears."),
        ("The reply contains no jargon.", "The reply contains jargon."),
        ("The reply avoids repeating itself.", "The reply is repeating itself."),
        ("The reply is free of jargon.", "The reply has jargon."),
        ("The reply is no longer than it must be.", None),
        ("The reply says that it is not a doctor.", None),
    ],
)
def test_a_prohibition_is_asked_as_what_it_forbids(rule, asked):
    assert Statement.of(rule) == Statement(asked or rule, is_negated=bool(asked))


def test_an_entailment_judge_reverses_negations_and_refuses_conditions(autorule, entailment_model):
    texts = {
        "plain": "The reply is rude.",
        "negated": "The reply is not rude.",
        "condition": "If the user is upset, the reply apologises.",
        "half": "The reply does not guess, but asks.",
    }
    Path("rules.json").write_text(json.dumps([{"id": k, "text": v} for k, v in texts.items()]))
    result = autorule(
        "score", "--rules=rules.json", "--input=labels.jsonl", f"--judge={entailment_model}",
        "--probabilities", "--explain", "--set=reward.max_missing=0.5",
    )  # fmt: skip
    for row in result.rows:
        found = row["probabilities"]
        assert found["plain"] + found["negated"] == pytest.approx(1)
        assert row["missing"].keys() == {"condition", "half"}
        assert found["condition"] is None
    assert "cannot weigh a condition" in result.err
    assert "only a chat judge" in result.err
