import json
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from autorule import Rule, RuleSet

TEXTS = ["The reply is kind.", "The reply says [bold]no[/bold]: twice."]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.txt", f"\ufeff# A comment\r\n1. {TEXTS[0]}\r\n\r\n- {TEXTS[1]}\r\n"),
        ("r.json", json.dumps(TEXTS)),
        ("r.yaml", json.dumps({"format": 1, "rules": [{"text": text} for text in TEXTS]})),
    ],
)
def test_every_form_gives_the_same_rules(autorule, name, content):
    Path(name).write_bytes(content.encode())
    shown = json.loads(autorule("rules", "show", name, "--json").out)
    assert [rule["text"] for rule in shown["rules"]] == TEXTS
    assert shown["hash"] == RuleSet(name="any", rules=TEXTS).hash
    assert TEXTS[1] in autorule("rules", "show", name).out


@given(
    text=st.text(min_size=1).filter(lambda text: text == text.strip()),
    pair=st.text("0123456789e", min_size=1),
    weight=st.floats(1e-9, 1e9),
)
@example(text="no", pair="12e345", weight=1e-6)
@example(text="a\x85b", pair="007", weight=1)
def test_a_rule_file_round_trips(tmp_path_factory, text, pair, weight):
    rule_set = RuleSet(name="n", parent=pair, rules=[Rule(text=text, pairs=[pair], weight=weight)])
    path = tmp_path_factory.getbasetemp() / "round-trip.yaml"
    rule_set.save(path)
    assert RuleSet.load(path) == rule_set


def test_a_name_means_its_highest_version(autorule):
    for version in (2, 10):
        RuleSet(name="mine", version=version, rules=TEXTS).save(f"rules/mine/v{version}.yaml")
    assert RuleSet.load("mine").version == 10
    listed = autorule("rules", "list").out
    assert all(name in listed for name in ("mine/v2.yaml", "mine/v10.yaml", "helpdesk/v1.yaml"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no rules"),
        ("format: 2\nrules: [a]", "upgrade AutoRule"),
        ("rules: [a, a]", "appears 2 times"),
        ("rules:\n- text: a\n  wieght: 2", "Did you mean 'weight'?"),
        ("rules:\n- text: a\n  text: b", "line 3"),
        ("rules: [{text: a, weight: -1}]", "rules.0.weight"),
        ("just words", "must hold a list"),
    ],
)
def test_bad_rule_files_name_the_cause(autorule, content, message):
    Path("r.yaml").write_text(content)
    assert message in autorule("rules", "show", "r.yaml", expect=2).err


def test_escape_sequences_in_a_rule_do_not_reach_the_terminal(autorule):
    Path("r.json").write_text(json.dumps(["Clear\x1b[2J the screen"]))
    assert "\x1b" not in autorule("rules", "show", "r.json").out
