"""`explain` finds planted preferences, adds to length, and keeps nothing of noise."""

import json
import math
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import yaml
from conftest import REPOSITORY, RULES_ALONE, read_json, read_rows, sets, write_rows
from hypothesis import given
from hypothesis import strategies as st
from servers import Http, between, chat_reply, last_message, reasoning_teacher, step_of
from sklearn.metrics import roc_auc_score

from autorule import (
    Reward,
    Rule,
    RuleSet,
    UsageError,
    audit_rules,
    explain_pairs,
    export_pairs,
    select_rules,
)
from autorule.core import stats
from autorule.selection.candidates import Library

EXACT = {"select.judged_words": 0}
FILLERS = [f"{a}{b}" for a in ("ka", "lo", "mi", "nu", "pe") for b in ("ra", "so", "ti", "vu")]
# Too many words for any one phrase to stand in for the trait.
JOKES = [f"jq{a}{b}" for a in "abcdefghijklmnopqrst" for b in "abcdefghij"]
NO_CHECK = {"startup_check": False}


def planted(count, worth, seed=0):
    """Pairs won by the reply that is worth more, with some noise."""
    rng = random.Random(seed)

    def reply():
        parts = rng.choices(FILLERS, k=rng.randint(4, 14))
        for options in (["sorry"], ["zebra"], JOKES):
            parts += [rng.choice(options) if rng.random() < 0.4 else rng.choice(FILLERS)]
        rng.shuffle(parts)
        return " ".join(parts) + rng.choice(".?")

    sides = (
        sorted((reply(), reply()), key=lambda t: -worth(t) - rng.gauss(0, 0.5))
        for _ in range(count)
    )
    return [{"prompt": f"Q{n}", "chosen": a, "rejected": b} for n, (a, b) in enumerate(sides)]


def mixed(text):
    return 1.5 * ("zebra" in text) - 1.5 * ("sorry" in text) + len(text) / 30


def humour(text):
    return 2 * ("jq" in text)


def judge_of(sees):
    """It gives probabilities. `sees` maps a word of a rule to a test of the reply."""

    def script(body):
        rule, reply = last_message(body).splitlines()[-1], between(last_message(body), "reply")
        noise = random.Random(rule + reply).random()
        test = next((each for word, each in sees.items() if word in rule), lambda _: noise > 0.7)
        yes = 0.05 + 0.8 * test(reply) + 0.1 * noise
        top = [{"token": t, "logprob": math.log(p)} for t, p in (("Yes", yes), ("No", 1 - yes))]
        answer = chat_reply("Yes")
        answer["choices"][0]["logprobs"] = {"content": [{"top_logprobs": top}]}
        return answer

    return script


def judges(serve, first, second=None):
    servers = serve(judge_of(first)), serve(judge_of(first if second is None else second))
    named = {
        role: {"url": s.url, **NO_CHECK}
        for role, s in zip(("judge", "second_judge"), servers, strict=True)
    }
    return named, servers[0]


def has_joke(reply):
    return "jq" in reply


def test_one_command_finds_rewards_and_penalties_beside_length(autorule):
    file = write_rows("pairs.jsonl", planted(600, mixed))
    found = json.loads(
        autorule("explain", file, "--out=run", "--json", *sets(select__judged_words=0)).out
    )
    kinds = {rule["text"]: rule["kind"] for rule in found["rules"]}
    assert kinds == {'The reply says "zebra".': "reward", "The reply says sorry.": "penalty"}
    assert all((r["labels"]["value"] > 0.5) == (r["kind"] == "reward") for r in found["rules"])
    auc = {name: figure["value"] for name, figure in found["auc"].items()}
    assert auc["length"] < auc["rules"] < auc["rules_and_length"] > auc["black_box"] - 0.03

    replies = ["zebra.", "kara.", "kara " * 30, "sorry."]
    write_rows("replies.jsonl", [{"prompt": "Hi", "response": each} for each in replies])
    best, short, long, worst = (
        r["score"]
        for r in autorule("score", "--config=run/config.yaml", "--input=replies.jsonl").rows
    )
    assert best > short == long > worst
    shown = autorule("explain", file, "--out=run")
    assert shown.err.count("already finished") == 2
    assert "zebra" in shown.out
    assert "What the raters reward" in Path("run/report.html").read_text()


def test_train_takes_the_run_as_it_stands(autorule, chat_model):
    explain_pairs(write_rows("pairs.jsonl", planted(300, mixed)), out="run", overrides=EXACT)
    steps = {"max_steps": 1, "max_completion_length": 8}
    autorule("train", "--out=run", "--policy", chat_model, *RULES_ALONE, *sets(grpo__trainer=steps))
    assert RuleSet.load("run/grpo/rules.yaml") == RuleSet.load("run/select/rules.yaml")


@pytest.mark.parametrize("length", [len, lambda text: len(text.split())])
def test_length_is_a_control_and_never_a_rule(autorule, length):
    rows = planted(400, lambda text: 100 * length(text))
    long = {"text": "The reply is long.", "check": {"min_words": 12}}
    found = explain_pairs(rows, rules=[long], out="run", overrides=EXACT)
    assert (found.rules, found.auc["length"].value > 0.95) == ((), True)
    autorule("report", "run")
    assert "No rule is shown to add to length" in Path("run/report.html").read_text()
    assert [r.text for r in explain_pairs(rows, keep=[long], overrides=EXACT).rules] == [
        long["text"]
    ]


@pytest.mark.parametrize(("groups", "copies"), [(120, 1), (12, 10)])
def test_noise_seldom_gives_a_rule(groups, copies):
    """With copies, a group's pairs share their replies, and one taste decides them all."""
    from autorule.core.config import Config
    from autorule.data import load_splits
    from autorule.data.pairs import both_sides, group_numbers
    from autorule.selection.discovery import Discovery

    config, kept = Config.load(overrides=EXACT), 0
    for trial in range(100):
        rows = planted(groups, lambda _: 0, trial)
        rows = [
            {k: f"{FILLERS[n]} {v}" if k != "prompt" else v for k, v in r.items()}
            for r in rows
            for n in range(copies)
        ]
        splits = load_splits(config.data, 0, rows=rows)
        pairs = splits.select.pairs + splits.train.pairs
        kept += bool(Discovery(config, both_sides(pairs), group_numbers(pairs)).run().choice.kept)
    assert kept <= 8


def test_a_race_finds_a_judged_rule_in_its_sharpest_wording_with_a_third_of_the_calls(serve):
    def blurred(reply):
        return has_joke(reply) != (len(reply) % 4 == 0)

    settings, server = judges(serve, {"funny": blurred, "joke": has_joke})
    found = explain_pairs(planted(400, humour), out="run", overrides=settings)
    first = found.rules[0]
    assert (first.text, first.kind, first.second_judge) == ("The reply makes a joke.", "reward", 1)
    assert found.auc["rules"].value > 0.8
    asked = {
        re.sub(r"\(This one.*\) ", "", last_message(each).splitlines()[-1])
        for each in server.requests
    }
    assert len(server.requests) <= len(asked) * 800 / 3
    assert {"outraced"} <= {
        each.reason for each in RuleSet.load("run/select/rules.yaml").selection.dropped
    }


@pytest.fixture
def small_library():
    library = yaml.safe_load((REPOSITORY / "rules/library.yaml").read_text())
    library["traits"] = [["is funny"], ["is sad"], ["is rude"], ["warns of a danger"]]
    Path("rules").mkdir()
    Path("rules/library.yaml").write_text(yaml.safe_dump(library | {"traits_of_the_exchange": []}))


def test_a_rule_must_be_seen_by_two_judges(serve, small_library):
    first = {"funny": has_joke, "danger": lambda reply: 0.3 * has_joke(reply)}
    settings, _ = judges(serve, first, {"funny": lambda reply: len(reply) % 2})
    rows = planted(300, lambda text: humour(text) + ("zebra" in text))
    assert all(rule.is_exact for rule in explain_pairs(rows, out="run", overrides=settings).rules)
    dropped = {
        each.text: each.reason for each in RuleSet.load("run/select/rules.yaml").selection.dropped
    }
    assert (dropped["The reply is funny."], dropped["The reply warns of a danger."]) == (
        "disputed",
        "not seen",
    )


def test_beyond_its_budget_the_judge_is_distilled(serve, small_library):
    def calls(count):
        settings, server = judges(serve, {"funny": has_joke})
        found = explain_pairs(
            planted(count, humour),
            overrides=settings | {"select.judged_words": 8000, "data.max_test": 50},
        )
        assert "The reply is funny." in [rule.text for rule in found.rules[:2]]
        return len(server.requests)

    assert calls(3000) < 1.5 * calls(300)


def test_a_dry_run_counts_and_a_capped_run_resumes(autorule, serve, small_library):
    settings, server = judges(serve, {"funny": has_joke})
    command = ["explain", write_rows("pairs.jsonl", planted(200, humour)), *sets(**settings)]
    table = autorule(*command, "--dry-run").out
    assert not server.requests
    assert not Path("runs").exists()
    estimate = int(re.search(r"(?m)^all +([\d,]+)", table)[1].replace(",", ""))
    autorule(*command, "--max-calls=300", expect=1)
    assert "The reply is funny." in autorule(*command).out
    assert (
        len({last_message(each) for each in server.requests})
        == len(server.requests)
        < 1.2 * estimate
    )


def test_a_teacher_names_what_the_library_lacks(serve, small_library):
    def teacher(body):
        if "Group A" in (text := last_message(body)):
            is_joke = text.partition("Group B")[0].count("jq") >= 5
            return chat_reply("- The reply plays a prank." if is_joke else "- The reply is plain.")
        if "Reword" in body["messages"][0]["content"]:
            return Http(400)
        return (
            chat_reply('["The reply is nice."]')
            if step_of(body) == "extract"
            else reasoning_teacher(body)
        )

    settings, _ = judges(serve, {"prank": has_joke})
    settings["extract"] = {"pairs": 6, "embedder": tiny.save_embedder("embedder", [])}
    rows = [{k: re.sub(r"jq\w+", "jq", v) for k, v in r.items()} for r in planted(300, humour)]
    explain_pairs(rows, teacher_url=serve(teacher).url, out="run", overrides=settings)
    found = RuleSet.load("run/select/rules.yaml")
    tried = {each.text for each in (*found.rules, *found.selection.dropped)}
    assert {"The reply plays a prank.", "The reply is nice."} <= tried
    assert found.parent == RuleSet.load("run/extract/rules.yaml").hash


def test_a_stored_explanation_opens_and_scores_as_it_did(autorule):
    shutil.copytree(REPOSITORY / "tests/fixtures/explained-1", ".", dirs_exist_ok=True)
    assert autorule("explain", "pairs.jsonl", "--out=run").err.count("already finished") == 2
    rows = autorule("score", "--config=run/config.yaml", "--input=scores.jsonl").rows
    assert [row["score"] for row in rows] == pytest.approx(
        [row["score"] for row in read_rows("scores.jsonl")]
    )
    assert "What the raters reward" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("check", "degree"),
    [
        ({"measure": "grounded"}, 2 / 4),
        ({"measure": "coverage"}, 2 / 3),
        ({"measure": "grounded_numbers"}, 1 / 2),
        ({"measure": "grounded", "low": 0.25, "high": 1.25, "negate": True}, 0.75),
        ({"measure": "rate", "regex": r"\d+", "high": 50}, 0.5),
        (lambda reply: "lease" in reply, 1),
        (lambda reply, prompt: len(prompt) / 4, 0.25),
        (lambda reply: 7, None),
        (lambda reply: 1 / 0, None),
    ],
)
def test_a_check_counts_by_degrees(check, degree):
    reward = Reward.from_rules([Rule(text="It holds.", check=check)])
    (row,) = reward.score(["When is my lease 17 over?"], ["The lease 17 is over after 30 days."])
    assert row["score"] == pytest.approx(degree)


def test_a_function_can_be_selected_and_a_file_runs_no_code():
    rule = Rule(text="It has a zebra.", check=lambda reply: "zebra" in reply)
    selected = select_rules([rule], planted(400, mixed))
    selected.save("rules.yaml")
    Path("other.yaml").write_text(
        re.sub(r"function: .*", "function: os.system", Path("rules.yaml").read_text())
    )
    assert Reward.from_rules(selected).score(["Hi"], ["zebra"])[0]["score"] == 1
    with pytest.raises(UsageError, match="runs no code"):
        Reward.from_rules("other.yaml").score(["Hi"], ["zebra"])


@pytest.mark.parametrize("reads_prompt", [False, True])
def test_an_entailment_judge_reads_the_prompt_for_a_rule_that_asks(entailment_model, reads_prompt):
    rule = Rule(text="The reply answers the question.", reads_prompt=reads_prompt)
    reward = Reward.from_rules(
        [rule], judge=entailment_model, overrides={"reward.probabilities": True}
    )
    first, second = (row["score"] for row in reward.score(["Why?", "Where is it?"], ["Here."] * 2))
    assert (first != pytest.approx(second)) == reads_prompt


def test_the_library_holds_no_rule_twice():
    library = Library.load()
    texts = [r.text for r in library.exact] + [
        t for c in library.traits for t in (c.rule.text, *c.wordings)
    ]
    assert len(set(texts)) == len(texts) > 150


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=30))
def test_auc_is_that_of_each_pair_in_both_orders(values):
    margins = np.array(values, float)
    expected = roc_auc_score(np.repeat([1, 0], len(values)), np.r_[margins, -margins])
    assert stats.auc(margins, np.arange(len(values))).value == pytest.approx(expected)


def test_rules_written_by_hand_are_audited_on_every_pair_and_advice_fits(autorule):
    rows, rule = planted(300, mixed), {"text": "It asks.", "check": {"contains": "?"}}
    found = audit_rules([rule], rows)
    assert found.pairs == 300
    assert "judge" not in found.conclusion["next"]
    Path("rules.json").write_text(json.dumps([rule]))
    held_out = write_rows("held.jsonl", export_pairs(rows, split="test").rows)
    result = autorule("audit", "--rules=rules.json", "--dataset", held_out, "--out=run")
    assert read_json("run/audit/metrics.json")["pairs"] == len(read_rows(held_out))
    assert "Next: autorule explain held.jsonl" in result.err
