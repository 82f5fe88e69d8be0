"""Rows that are not independent share a split, and count once. A tie is never a win."""

import random
import shutil
from pathlib import Path

import pytest
import yaml
from conftest import REPOSITORY, assistant, read_json, user, write_rows

from autorule import AutoRuleError, export_pairs, inspect_pairs, select_rules

INPUTS = REPOSITORY / "tests/inputs/rollouts"
SPELLINGS = [str, "{} ".format, str.lower, lambda t: t.replace(" ", "  "), lambda t: t.rstrip("?")]


def splits_by(key, rows, **overrides):
    found = {}
    for name in ("train", "select", "test"):
        for row in export_pairs(rows, split=name, overrides=overrides):
            found.setdefault(key(row), set()).add(name)
    assert set().union(*found.values()) == {"train", "select", "test"}
    return max(map(len, found.values()))


def test_spellings_of_a_pair_count_once_in_any_order():
    rows = [
        {"prompt": spell(f"What is {n}?"), "chosen": spell("It is fine"), "rejected": "No."}
        for n in range(60)
        for spell in SPELLINGS
    ]
    assert inspect_pairs(rows).dropped == {"repeated": 240}
    assert sorted(map(str, export_pairs(rows, split="test"))) == sorted(
        map(str, export_pairs(rows[::-1], split="test"))
    )
    assert len(export_pairs([{"prompt": "Hi", "chosen": "Yes.", "rejected": "yes"}])) == 1


def test_spellings_of_a_prompt_and_turns_of_a_dialogue_share_a_split():
    def row(n, turns, opening):
        later = [each for at in range(turns) for each in (assistant("Go on."), user(f"More {at}"))]
        prompt = [*opening, user(SPELLINGS[turns](f"What is {n}?")), *later]
        return {"n": n, "prompt": prompt, "chosen": f"Yes {turns}.", "rejected": "No."}

    for opening in ([], [user("Hello"), assistant("Hi")]):  # A greeting joins no dialogues.
        rows = [row(n, turns, opening) for n in range(80) for turns in range(5)]
        assert splits_by(lambda row: row["n"], rows) == 1
    assert splits_by(lambda row: row["n"], rows, **{"data.grouping": "prompt"}) > 1


@pytest.mark.parametrize("prompt", ["Write a headline.", "Write headline {}."])
def test_a_group_column_decides_the_split(prompt):
    rows = [
        {"story": n // 4, "prompt": prompt.format(n), "chosen": f"{n // 4} {n}", "rejected": "No."}
        for n in range(400)
    ]
    story = lambda row: row["chosen"][0]["content"].split()[0]  # noqa: E731
    assert splits_by(story, rows, **{"data.map.group": "story"}) == 1
    with pytest.raises(AutoRuleError, match="which no row has"):
        inspect_pairs(rows, overrides={"data.map.group": "storey"})


def test_noise_in_five_spellings_seldom_leaves_a_rule():
    words = ["alpha", "beta", "gamma", "delta", "omega", "kappa"]
    rules = [{"text": f"It says {word}.", "check": {"contains": word}} for word in words]
    shares, kept = {"data.select_share": 0.45, "data.test_share": 0}, 0
    for trial in range(200):
        rng, rows = random.Random(trial), []
        for n in range(60):
            chosen, rejected = (" ".join([*rng.sample(words, 3), side]) for side in "ab")
            rows += [
                # A different last word keeps them from being dropped as repeats.
                {"prompt": spell(f"What is {n}?"), "chosen": f"{chosen} {at}", "rejected": rejected}
                for at, spell in enumerate(SPELLINGS)
            ]
        try:
            kept += bool(select_rules(rules, rows, overrides=shares).rules)
        except AutoRuleError as error:
            assert "No rule survived" in str(error)  # noqa: PT017
    assert kept <= 16


def test_a_stored_run_keeps_its_split(autorule):
    rows = [
        {"prompt": spell(f"What is {n}?"), "chosen": "alpha", "rejected": "No."}
        for n in range(60)
        for spell in SPELLINGS
    ]
    Path("rules.yaml").write_text("- {text: It says alpha., check: {contains: alpha}}")
    flags = ["--rules=rules.yaml", "--dataset", write_rows("pairs.jsonl", rows), "--out=run"]
    autorule("select", *flags, "--set=data.grouping=prompt")
    config = yaml.safe_load((file := Path("run/config.yaml")).read_text())
    del config["data"]["grouping"]  # As releases before that key wrote it.
    file.write_text(yaml.safe_dump(config))
    shutil.copy("run/split.json", "before.json")
    assert "already finished" in autorule("select", "--out=run").err
    autorule("audit", "--out=run")
    assert read_json("run/split.json") == read_json("before.json")


def test_a_tie_is_no_win(autorule):
    mapped = "--map=prompt=question,response_a=response_A,response_b=response_B,winner=label"
    winners = ["About seven minutes.", "On a sunny sill."]
    for name, flags in [
        ("a-equals-b-read-as-a-wins", [mapped]),
        ("a-equals-b-read-as-a-wins", [mapped, "--map=a_wins=A>B,b_wins=B>A"]),
        ("status-tie-kept-as-a-win", []),
    ]:
        rows = autorule("data", "export", INPUTS / f"{name}.jsonl", *flags).rows
        assert [row["chosen"][0]["content"] for row in rows] == winners


@pytest.mark.parametrize(
    ("label", "winner"),
    [("A<B", "b"), ("[[B>>A]]", "b"), ("a > b", "a"), ("B=A", None), ("A≈B", None)],
)
def test_a_comparison_keeps_its_sign(label, winner):
    rows = [
        {"prompt": f"Q{n}", "response_a": "a", "response_b": "b", "label": each}
        for n, each in enumerate(["A", label])
    ]
    assert [row["chosen"][0]["content"] for row in export_pairs(rows)][1:] == [winner] * bool(
        winner
    )


@pytest.mark.parametrize(
    "mark", [{"is_tie": True}, {"Outcome": "Draw"}, {"chosen-rating": 4, "rejected-rating": 4.0}]
)
def test_a_pair_that_is_marked_as_tied_is_dropped(mark):
    rows = [
        {"prompt": f"Q{n}", "chosen": "a", "rejected": "b", **more}
        for n, more in enumerate([{}, mark])
    ]
    assert inspect_pairs(rows).dropped == {"tied": 1}
