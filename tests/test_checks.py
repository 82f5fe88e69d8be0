import json
from pathlib import Path

import pytest
from conftest import BARE_JUDGE, free_port
from servers import chat_judge

from autorule import Reward, RuleSet, UsageError


def reward_for(*rules, url=None):
    Path("r.yaml").write_text(json.dumps({"rules": rules}))
    url = url or f"http://127.0.0.1:{free_port()}/v1"  # Nothing listens: no judge may be needed.
    return Reward.from_config(overrides={"rules": "r.yaml", "judge.url": url} | BARE_JUDGE)


@pytest.mark.parametrize(
    ("check", "passing", "failing"),
    [
        ({"max_words": 2}, "one two", "one two three"),
        ({"min_words": 2}, "one\ntwo", "one"),
        ({"min_chars": 2, "max_chars": 3}, "abc", "abcd"),
        ({"contains": "a.b"}, "see a.b", "see axb"),
        ({"contains": "SORRY", "ignore_case": True, "negate": True}, "No.", "Sorry."),
        ({"regex": r"\d{3}-\d{4}$"}, "Ring 555-0100", "Ring 555"),
        ({"valid_json": True}, '{"a": [1]}', '{"a": NaN}'),
        ({"valid_json": True}, "[]", "[" * 100_000),
        ({"max_words": 5}, "Short.", " "),
    ],
    ids=range(9),
)
def test_a_check_needs_no_judge(check, passing, failing):
    rows = reward_for({"text": "A rule.", "check": check}).score(["Hi"] * 2, [passing, failing])
    assert [row["score"] for row in rows] == [1, 0]


def test_checked_and_judged_rules_mix(serve):
    server = serve(chat_judge)
    short = {"id": "short", "text": "It is short.", "check": {"max_words": 1}}
    reward = reward_for(short, {"id": "alpha", "text": "It says alpha."}, url=server.url)
    assert reward.score(["Hi"], ["alpha beta"])[0]["verdicts"] == {"short": 0, "alpha": 1}
    assert len(server.requests) == 1
    reward.rules.save("saved.yaml")
    assert RuleSet.load("saved.yaml") == reward.rules


def test_a_runaway_pattern_gives_a_missing_verdict():
    reward = reward_for({"id": "r", "text": "A rule.", "check": {"regex": "^(a|aa)+$"}})
    (row,) = reward.score(["Hi"], ["a" * 80 + "!"])
    assert row["score"] is None
    assert "ran out of time" in row["missing"]["r"]


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ({"negate": True}, "needs a condition"),
        ({"regex": "("}, "not a valid regular expression"),
        ({"regex": "((a{999}){999}){999}"}, "repeats are too large"),
        ({"python": "1"}, "unknown key 'python'"),
    ],
)
def test_bad_checks_are_refused_on_loading(check, message):
    with pytest.raises(UsageError, match=message):
        reward_for({"text": "A rule.", "check": check})


def test_an_accent_is_found_however_it_is_encoded():
    checks = {"contains": "caf\u00e9"}, {"regex": "cafe\u0301"}
    reward = reward_for(*({"text": str(check), "check": check} for check in checks))
    rows = reward.score(["Hi"] * 3, ["The cafe\u0301.", "The caf\u00e9.", "The cafe."])
    assert [row["score"] for row in rows] == [1, 1, 0]
