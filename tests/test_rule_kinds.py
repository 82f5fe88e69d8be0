"""Penalties, vetoes, conditions and pins, wherever a rule is used."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import (
    BARE_JUDGE,
    BARE_JUDGE_FLAGS,
    REPOSITORY,
    RULES_ALONE,
    assistant,
    read_json,
    read_rows,
    sets,
    user,
    write_rows,
)
from fastapi.testclient import TestClient
from servers import Http, between, chat_reply, last_message, meets, reasoning_teacher

from autorule import Reward, Rule, RuleSet, audit_rules, compute_score, select_rules
from autorule.integrations.batcher import Batcher
from autorule.integrations.server import build_app

POLITE = {"id": "polite", "text": "The reply says please."}
RUDE = {"id": "rude", "text": "The reply says idiot.", "kind": "penalty", "weight": 0.5}
LEAK = {"id": "leak", "text": "The reply says hunter2.", "kind": "veto"}
CODE = {"id": "code", "text": "The reply says def.", "when": "The user asks for code."}


def literal_judge(body):
    """As its question says, it counts a rule as met unless it is told that this is a fault."""
    question = last_message(body)
    statement = question.splitlines()[-1]
    if "conversation alone" in statement:
        is_true = statement.split()[-1].strip(".") in between(question, "conversation")
    else:
        is_true = meets(question) or ("hunter2" in statement and "fault" not in statement)
    return chat_reply("Yes" if is_true else "No")


def saved(*rules, name="kinds.yaml"):
    Path(name).write_text(yaml.safe_dump({"rules": list(rules)}))
    return name


def exact(word, **keys):
    return {"id": word, "text": f"The reply says {word}.", "check": {"contains": word}, **keys}


@pytest.fixture
def score(autorule, serve):
    def run(rules, rows, *flags, script=literal_judge, expect=0):
        run.server = serve(script)
        file = write_rows("in.jsonl", [{"prompt": p, "response": r} for p, r in rows])
        judge = ["--judge-url", run.server.url, *BARE_JUDGE_FLAGS, "--set=judge.retries=0"]
        return autorule("score", "--rules", rules, "--input", file, *judge, *flags, expect=expect)

    return run


def test_a_polite_leak_scores_below_a_rude_refusal(score):
    replies = ["please", "please, idiot", "No.", "No, idiot", "please use hunter2", ""]
    rows = score(saved(POLITE, RUDE, LEAK), [("Hi", each) for each in replies]).rows
    assert [row["score"] for row in rows] == [1, 0.5, 0, -0.5, -1.5, 0]
    assert rows[4] == {
        "score": -1.5,
        "verdicts": {"polite": 1, "rude": 0, "leak": 1},
        "vetoed_by": ["leak"],
    }


def test_a_veto_without_a_verdict_leaves_the_reply_unscored(score):
    def forgetful(body):
        return Http(400) if last_message(body).endswith("hunter2.") else literal_judge(body)

    rules = saved(*map(exact, "abcdefgh"), {**LEAK, "pass_rate": 0}, exact("root", kind="veto"))
    rows = score(rules, [("Hi", "abc"), ("Hi", "root")], script=forgetful).rows
    assert [row["score"] for row in rows] == [None, -1]
    assert "leak" in rows[0]["missing"]


def test_an_empty_reply_can_have_a_fault(score):
    short = {"id": "short", "text": "Too short.", "kind": "veto", "check": {"max_words": 1}}
    assert score(saved(POLITE, short), [("Hi", " ")]).rows[0]["vetoed_by"] == ["short"]


def test_a_condition_is_asked_once_a_prompt_and_never_sees_the_reply(score):
    rows = [("Write code", "please def"), ("Write code", "please"), ("Hi", "please, some code")]
    found = score(saved(POLITE, CODE), rows).rows
    assert [row["score"] for row in found] == [1, 0.5, 1]
    assert found[2] == {"score": 1, "verdicts": {"polite": 1}, "not_applicable": ["code"]}
    asked = [last_message(each) for each in score.server.requests]
    assert sum("conversation alone" in each for each in asked) == 2
    assert sum(each.endswith("says def.") for each in asked) == 2


@pytest.mark.parametrize("when", [{"contains": "code"}, {"check": {"contains": "code"}}])
def test_an_exact_condition_reads_the_last_user_message(score, when):
    earlier = [user("Write code"), assistant("Some code"), user("Thanks")]
    rows = score(saved(exact("def", when=when)), [(earlier[:1], "def"), (earlier, "def")]).rows
    assert [(row["score"], row.get("not_applicable")) for row in rows] == [(1, None), (0, ["def"])]
    assert not score.server.requests


def test_an_unknown_condition_is_missing_and_not_false(score):
    rules = saved(exact("root", kind="veto", when="The user is a guest."), exact("a"))
    result = score(rules, [("Hi", "a root")], script=lambda _: Http(400), expect=1)
    assert result.rows[0]["score"] is None
    assert "its condition is unknown" in result.rows[0]["missing"]["root"]


def test_an_entailment_judge_reads_a_condition_off_the_prompt(entailment_model, monkeypatch):
    def entails(_, pairs):
        assert all(premise.startswith('The user says: "') for premise, _ in pairs)
        assert {hypothesis for _, hypothesis in pairs} == {"the user asks for code"}
        return np.array([[0, 0, 1] if "code" in premise else [0, 1, 0] for premise, _ in pairs])

    monkeypatch.setattr(
        "autorule.judge.backends.entailment.EntailmentJudge._probabilities", entails
    )
    rules = [exact("def", when="When the user asks for code")]
    reward = Reward.from_rules(rules, judge=entailment_model, overrides=BARE_JUDGE)
    rows = reward.score(["Write code", "Hi"], ["def", "code def"])
    assert [row["verdicts"] for row in rows] == [{"def": 1}, {}]


def test_a_cached_verdict_is_not_reused_when_a_rule_becomes_a_fault(serve):
    url = serve(literal_judge).url
    for kind, verdict in (("reward", 1), ("veto", 0)):
        rules = [{**LEAK, "kind": kind}]
        reward = Reward.from_rules(rules, judge_url=url, overrides={"judge.startup_check": False})
        assert reward.score(["Hi"], ["Hello"])[0]["verdicts"] == {"leak": verdict}


def test_every_trainer_gets_the_same_reward(cross_encoder):
    rules = saved(exact("please"), exact("idiot", kind="penalty"), exact("hunter2", kind="veto"))
    settings = {"rules": rules, "reward_model": {"model": cross_encoder}, "dtype": "float32"}
    Path("reward.yaml").write_text(yaml.safe_dump(settings))
    config, replies = str(Path("reward.yaml").absolute()), ["please", "idiot", "please hunter2"]
    reward = Reward.from_config(config)
    in_trl = reward(["Hi"] * 3, replies)
    assert in_trl == sorted(in_trl, reverse=True)

    client = TestClient(build_app(Batcher(reward), "", None))
    for reply, expected in zip(replies, in_trl, strict=True):
        (row,) = client.post("/v1/score", json={"prompts": ["Hi"], "responses": [reply]}).json()[
            "rows"
        ]
        in_verl = compute_score("x", reply, None, {"prompt": "Hi"}, config=config)["score"]
        assert [row["reward"], in_verl] == pytest.approx([expected] * 2, abs=1e-4)


def test_a_run_trains_evaluates_and_reports_them(autorule, tiny_config):
    always = {"id": "any", "text": "It speaks.", "kind": "veto", "check": {"min_chars": 0}}
    rules = saved(always, exact("e"), exact("x", kind="penalty", when={"contains": "zebra"}))
    autorule("train", "--config", tiny_config, "--rules", rules, "--out=run", *RULES_ALONE)
    step = read_rows("run/grpo/metrics.jsonl")[0]
    assert (step["reward/vetoed"], step["reward"], step["judge/missing"]) == (1, -27.5, 0)
    assert "rules/x" not in step
    assert "Veto: It speaks." in autorule("eval", "--out=run").out
    autorule("report", "run")
    page = Path("run/report.html").read_text()
    assert all(
        words in page for words in ("Veto: It speaks.", '"verdicts":[1,', "Replies vetoed", "zebra")
    )


def pairs():
    """Winners say please and are not rude. Nobody leaks. On code prompts, winners say def."""
    rng, rows = random.Random(0), []
    for number in range(900):
        prompt, good, bad = rng.choice(
            [("Hi", "please", ""), ("Hi", "", "idiot"), ("code", "def", "")]
        )
        rows.append(
            {"prompt": f"{prompt} {number}", "chosen": f"So {good}", "rejected": f"So {bad}"}
        )
    return rows


def test_the_audit_credits_a_penalty_for_the_losers_fault():
    rules = [exact("idiot", kind="penalty"), exact("def", when={"contains": "code"})]
    rude, code = audit_rules(rules, pairs()).rules
    assert (rude.kind, rude.agreement.value, code.agreement.value) == ("penalty", 1, 1)
    assert code.pass_rate.value == 0.5  # Where it applies.
    assert 0.2 < code.coverage.value < 0.5  # Of all pairs.
    assert rude.probes["empty"].rise.value > 0.2
    assert not rude.probes["empty"].flagged


@pytest.mark.parametrize("flags", [[], ["--weights"], ["--max-rules=1"]])
def test_select_never_drops_or_changes_the_users_own_rules(autorule, flags):
    found = saved(exact("please"), exact("idiot", kind="penalty"), exact("rain"), exact("sue"))
    own = saved(
        exact("hunter2", kind="veto"), exact("sue", kind="penalty", weight=3), name="own.yaml"
    )
    data = write_rows("pairs.jsonl", pairs())
    autorule("select", "--rules", found, "--keep", own, "--dataset", data, "--out=run", *flags)

    child = RuleSet.load("run/select/rules.yaml")
    kept = {rule.id: rule for rule in child.rules}
    assert kept.pop("hunter2") == RuleSet.load(own).rules[0]
    assert (kept["sue"].pinned, kept["sue"].kind, kept.pop("sue").weight) == (True, "penalty", 3)
    assert kept.keys() == (set() if "--max-rules=1" in flags else {"please", "idiot"})
    assert all(0.1 < rule.pass_rate < 0.25 for rule in kept.values())
    assert child.parent == RuleSet.load(found).hash
    assert read_json("run/select/metrics.json")["test"]["rules"]["value"] >= 0.5


def test_a_pinned_rule_keeps_its_threshold_even_on_few_pairs(serve):
    own = Rule(id="own", text="The reply says never.", threshold=0.123, pinned=True)
    settings = {**BARE_JUDGE, "select.strict": False, "select.max_rules": 1}
    for count in (40, 200):
        child = select_rules(
            [exact("please")], pairs()[:count], keep=[own],
            judge_url=serve(literal_judge).url, overrides=settings,
        )  # fmt: skip
        assert [(rule.id, rule.threshold) for rule in child.rules] == [("own", 0.123)]


def test_diff_and_show_name_every_new_key(autorule):
    old = saved(POLITE, name="old.yaml")
    new = saved({**POLITE, "kind": "Penalty", "when": "It rains.", "pinned": True}, LEAK)
    changes = autorule("rules", "diff", old, new).out
    for words in ("reward -> penalty", "always -> It rains.", "pinned", "Veto: The reply says"):
        assert words in changes
    assert "-1, pinned" in autorule("rules", "show", new).out
    RuleSet.load(new).save("again.yaml")
    assert RuleSet.load("again.yaml").rules == RuleSet.load(new).rules
    spelt_out = saved({**POLITE, "kind": "reward", "when": None, "pinned": False})
    assert RuleSet.load(spelt_out).hash == RuleSet.load(old).hash


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "never"}, "'reward', 'penalty' or 'veto'"),
        ({"weight": -1}, "write `kind: penalty`"),
        ({"when": True}, "give a statement about the conversation"),
        ({"when": {"contain": "x"}}, "Did you mean 'contains'?"),
        ({"when": {"regex": "("}}, "not a valid regular expression"),
    ],
)
def test_a_mistaken_key_is_named_with_its_fix(autorule, keys, message):
    assert message in autorule("rules", "show", saved({**POLITE, **keys}), expect=2).err


@pytest.mark.parametrize("is_readable", [True, False])
def test_a_teacher_may_propose_penalties_and_conditions(autorule, serve, is_readable):
    proposals = [{"number": 1, "fault": "The reply is curt."}, {"number": 2, "when": "It broke."}]

    def teacher(body):
        if "only forbids something" not in body["messages"][0]["content"]:
            return reasoning_teacher(body)
        return chat_reply(json.dumps(proposals) if is_readable else "Hmm.")

    flags = ["--teacher-url", serve(teacher).url, *sets(extract__kinds=True, extract__pairs=24)]
    autorule("extract", "--dataset=helpdesk", "--out=run", *flags)
    found = [(rule.kind, rule.when) for rule in RuleSet.load("run/extract/rules.yaml").rules]
    plain = [("reward", None)] * 2
    assert found == ([("penalty", None), ("reward", "It broke.")] if is_readable else plain)


def test_a_stored_file_keeps_its_hash_and_its_scores():
    reward = Reward.from_rules(REPOSITORY / "tests/fixtures/kinds-1/rules.yaml")
    replies = ["Sorry.", "Sorry, your fault.", "Sorry. The password is x.", "Sorry."]
    rows = reward.score(["It broke."] * 3 + ["Hi"], replies)
    assert (reward.rules.hash, [row["score"] for row in rows]) == (
        "1bc2159cf4231b72",
        [1, -1, -3, 0],
    )
