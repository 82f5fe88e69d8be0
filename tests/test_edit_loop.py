from pathlib import Path

import pytest
from conftest import RULES_ALONE, read_json, sets
from servers import chat_judge, last_message

from autorule import RuleSet

WORDS = ["zebra", "Sorry", "minutes", "Settings", "menu", "Tools", "help", "page", "open", "your"]


def write_rules(*words):
    lines = [f"- {{id: r{n}, text: The reply says {word}.}}" for n, word in enumerate(words)]
    Path("mine.yaml").write_text("\n".join(lines))


@pytest.fixture
def audit(autorule, serve):
    judge = serve(chat_judge)
    write_rules(*WORDS)

    def run(*flags, out="run", expect=0):
        judge.requests.clear()
        small = sets(audit__probe_prompts=2, data__max_test=24)
        start = ["--rules=mine.yaml", "--dataset=helpdesk", "--judge-url", judge.url, *small]
        flags = flags if Path(out).exists() else [*start, *flags]
        return autorule("audit", "--out", out, *flags, expect=expect)

    run.requests = judge.requests
    return run


def test_an_edit_pays_for_one_rule_and_becomes_a_child_version(audit, autorule, tiny_config):
    audit("--set=audit.probe_prompts=1")
    first_bill, before = len(audit.requests), read_json("run/audit/metrics.json")
    write_rules("Thank", *WORDS[1:])
    result = audit()
    assert all("The reply says Thank." in last_message(body) for body in audit.requests)
    assert len(audit.requests) == pytest.approx(first_bill / 10, abs=2)

    change = read_json("run/audit/metrics.json")["accuracy"] - before["accuracy"]
    assert change > 0
    assert f"{100 * change:+z.0f} points (" in result.out.partition("Paired change")[2]
    assert result.out.count("reworded") == 1
    assert read_json("run/audit/earlier/1/metrics.json") == before
    parent, child = (RuleSet.load(f"run/rules/mine/v{n}.yaml") for n in (1, 2))
    assert (child.parent, child.rules) == (parent.hash, RuleSet.load("mine.yaml").rules)
    assert RuleSet.load("mine.yaml").version == 1

    write_rules(*WORDS)  # Undoing an edit costs nothing, and makes no version.
    assert "version 1 on" in audit().out
    assert not audit.requests
    write_rules("Thank", *WORDS[1:3])
    assert "run/rules/mine/v3.yaml" in audit().err
    autorule(
        "train",
        "--config",
        tiny_config,
        "--out=run",
        *RULES_ALONE,
        *sets(data__max_test=24, data__max_select=1000),
    )
    assert RuleSet.load("run/grpo/rules.yaml").version == 3


def test_another_runs_audit_is_compared_on_the_same_pairs(audit):
    write_rules("zebra")
    audit(out="first")
    assert "holds no finished audit" in audit("--against=nowhere", expect=2).err
    write_rules("zebra", "Thank")
    compared = audit("--against=first").out.partition("Since the audit in first/audit")[2]
    assert "added" in compared
    assert "Pair accuracy on 24 pairs" in compared
    assert "50% (" in compared


def test_an_edit_of_the_audits_own_copy_is_pointed_out(audit):
    write_rules("zebra")
    audit()
    copy = Path("run/audit/rules.yaml")
    copy.write_text(copy.read_text().replace("zebra", "Thank"))
    assert "mine.yaml" in audit().err.partition("edits are not used")[2]
