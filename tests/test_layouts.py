"""Every layout gives the right winner, and a doubtful one is refused."""

import csv
import json
import re
from pathlib import Path

import pytest
from conftest import REPOSITORY, SHARED_DATA, assistant, conversations, user, write_rows
from hypothesis import given
from hypothesis import strategies as st

from autorule.data.pairs import split_transcript

SKY = {
    "prompt": [user("Sky colour?")],
    "chosen": [assistant("Blue.")],
    "rejected": [assistant("Brown.")],
}
DOCUMENTED = re.findall(
    r"^\| (.+?) \| `(\{.+\})` \|$", (REPOSITORY / "docs/data.md").read_text(), re.M
)
SHEET = {"prompt": "Sky colour?", "response_a": "Brown.", "response_b": "Blue."}


@pytest.fixture
def export(autorule):
    def run(rows, *arguments, expect=0):
        result = autorule(
            "data", "export", write_rows("pairs.jsonl", rows), *arguments, expect=expect
        )
        return result.err if expect else list(map(conversations, result.rows))

    return run


def test_every_row_in_the_docs_gives_the_same_pair_under_its_own_name(export, autorule):
    assert len(DOCUMENTED) >= 16
    for name, row in DOCUMENTED:
        assert export([json.loads(row)]) == [SKY], name
        assert f"Layout: {name}\n" in autorule("data", "inspect", "pairs.jsonl").out


@pytest.mark.parametrize(
    "winner", ["b", "B", " Response B", "model_b", "right", 2, "2", "Blue.", "B is better"]
)
def test_a_winner_can_be_written_in_many_ways(export, winner):
    assert export([SHEET | {"winner": winner}]) == [SKY]


@pytest.mark.parametrize("labels", [[0, 1], [1, 1], [1, 2, 0], [True, False], [1, -1], ["1", "0"]])
def test_a_winner_that_reads_two_ways_is_refused_even_when_skipping(export, labels):
    rows = [SHEET | {"prompt": f"Q{n}", "label": label} for n, label in enumerate(labels)]
    assert "--map a_wins=0" in export(rows, "--skip-bad-rows", expect=2)


def test_the_flag_settles_it_either_way(export):
    rows = [SHEET | {"label": 1}, SHEET | {"prompt": "Other", "label": 0}]
    for flag, winners in {"a_wins=0": ["Blue.", "Brown."], "a_wins=1": ["Brown.", "Blue."]}.items():
        assert [row["chosen"][0]["content"] for row in export(rows, "--map", flag)] == winners


def test_two_possible_winner_columns_are_refused(export):
    rows = [SHEET | {"label": "a", "choice": "b"}]
    assert "--map winner=COLUMN" in export(rows, expect=2)
    assert export(rows, "--map", "winner=choice") == [SKY]


def test_map_names_the_columns_of_anything_else(export):
    row = {"Task": "Sky colour?", "Good One": "Blue.", "bad": "Brown.", "pick": "y"}
    assert "found the columns Task, Good One" in export([row], expect=2)
    assert export([row], "--map", "prompt=Task,chosen=Good One", "--map", "rejected=bad") == [SKY]
    sides = "prompt=task,response_a=bad,response_b=good one,winner=pick,a_wins=x,b_wins=y"
    assert export([row], "--map", sides) == [SKY]
    assert "nope, which is not there" in export([row], "--map", "prompt=nope", expect=2)
    assert "Did you mean 'chosen'" in export([row], "--map", "choosen=bad", expect=2)


def test_system_prompts_earlier_turns_and_parts_are_kept(export):
    row = {
        "system": "Be brief.",
        "history": [["Hi", "Hello"]],
        "instruction": "Sum",
        "input": "1, 2",
    }
    parts = {"role": "assistant", "content": [{"type": "text", "text": t} for t in ("It is", "3")]}
    (pair,) = export([row | {"chosen": [parts], "rejected": 4}])
    assert [m["content"] for m in pair["prompt"]] == ["Be brief.", "Hi", "Hello", "Sum\n1, 2"]
    assert (pair["chosen"], pair["rejected"]) == ([assistant("It is\n3")], [assistant("4")])


@pytest.mark.parametrize("frame", ["Sky colour? {}", "\n\nHuman: Sky colour?\n\nAssistant: {}"])
def test_one_reply_may_be_a_prefix_of_the_other(export, frame):
    (pair,) = export(
        [{"chosen": frame.format("It is blue."), "rejected": frame.format("It is blue. Or not.")}]
    )
    assert (pair["prompt"], pair["chosen"]) == (SKY["prompt"], [assistant("It is blue.")])


def test_a_null_prompt_is_not_guessed_from_the_replies(export):
    row = {"prompt": None, "chosen": "Hello. It is blue.", "rejected": "Hello. It is brown."}
    assert export([row, SKY]) == [SKY]


def test_earlier_turns_may_differ(export):
    a, b = (
        [user("Q"), assistant(f"{side}1"), user("More?"), assistant(f"{side}2")] for side in "ab"
    )
    vote = {"conversation_a": a, "conversation_b": b, "winner": "model_b"}
    first, second = export([vote | {"turn": 1}, vote | {"turn": 2}])
    assert (first["chosen"], second["chosen"], second["rejected"]) == (b[1:2], b[1:], a[1:])


def test_rows_without_a_preference_are_counted_and_explained(autorule):
    def votes(prompt, *winners):
        return [SHEET | {"prompt": prompt, "winner": winner} for winner in winners]

    rows = (
        votes("majority", "b", "a", "b")
        + votes("split", "a", "b")
        + votes("none", "tie", "both_bad", "")
    )
    rows += [SHEET | {"winner": "a", "response_a": text} for text in ("Blue. ", " ")]
    write_rows("pairs.jsonl", rows)
    report = json.loads(autorule("data", "inspect", "pairs.jsonl", "--json").out)

    assert (report["rows"], report["pairs"], report["longer_wins"]["value"]) == (10, 1, 0)
    assert report["sample"]["chosen"] == SKY["chosen"]
    assert report["dropped"] == {
        "tied": 2, "with no label": 1, "with identical replies": 1, "with an empty reply": 1,
        "repeated": 1, "outvoted by opposite votes": 1, "with as many opposite votes": 2,
    }  # fmt: skip
    assert "the majority's pair is kept" in autorule("data", "inspect", "pairs.jsonl").out


turn_text = st.text("ab \n:", min_size=1).map(lambda text: f"x{text}x")


@given(
    st.lists(st.tuples(turn_text, turn_text), min_size=1, max_size=4),
    st.sampled_from(["", "Human", "Assistant"]),
)
def test_a_transcript_splits_back_into_its_turns(exchanges, marker_in_the_reply):
    turns = [text for exchange in exchanges for text in exchange]
    turns[-1] += f"\n\n{marker_in_the_reply}: x"
    speakers = ["Human", "Assistant"] * 4
    transcript = "".join(f"\n\n{who}: {text}" for who, text in zip(speakers, turns, strict=False))
    assert [message["content"] for message in split_transcript(transcript)] == turns


def _last_text(side):
    content = side[-1]["content"]
    return content if isinstance(content, str) else content[0]["value"]


def _numbered(row, second_wins):
    return (row["output_2"], row["output_1"]) if second_wins else (row["output_1"], row["output_2"])


SHARED_WINNERS = {
    "ultrafeedback/*.jsonl": lambda row: (_last_text(row["chosen"]), _last_text(row["rejected"])),
    "hh_helpful/*.jsonl": lambda row: (row["chosen"], row["rejected"]),
    "llmbar/*.json": lambda row: _numbered(row, row["label"] == 2),
    "alpaca_eval/gpt*.json": lambda row: _numbered(row, row["preference"] > 1.5),
    "llama_factory/dpo*.json": lambda row: (row["chosen"]["value"], row["rejected"]["value"]),
    "llama_factory/v1*.jsonl": lambda row: [
        _last_text(row[f"{s}_messages"]) for s in ("chosen", "rejected")
    ],
    "icai/*.csv": lambda row: (
        row[row["preferred_text"]],
        row["text_a" if row["preferred_text"] == "text_b" else "text_b"],
    ),
}


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the real data is not beside the checkout")
@pytest.mark.parametrize("pattern", SHARED_WINNERS)
def test_real_files_load_with_their_own_winners(autorule, pattern):
    files = sorted(SHARED_DATA.glob(pattern))
    assert files
    for file in files:
        with Path(file).open(encoding="utf-8") as lines:
            read = {
                ".csv": csv.DictReader,
                ".json": json.load,
                ".jsonl": lambda f: map(json.loads, f),
            }
            labelled = [SHARED_WINNERS[pattern](row) for row in read[file.suffix](lines)]
        pairs = autorule("data", "export", file).rows
        assert len(pairs) > 0.8 * len(labelled)
        rest = iter(labelled)  # An export keeps the file's order.
        for pair in pairs:
            won, lost = (_last_text(pair[side]).strip() for side in ("chosen", "rejected"))
            assert any(a.strip().endswith(won) and b.strip().endswith(lost) for a, b in rest)


def sides(rows):
    return {(row["chosen"][-1]["content"], row["rejected"][-1]["content"]) for row in rows}


def test_a_side_may_list_several_replies(autorule):
    file = REPOSITORY / "tests/inputs/rollouts/several-chosen-and-rejected.jsonl"
    found = sides(autorule("data", "export", file).rows)
    assert found == {("About seven minutes.", "An hour or so."), ("A lime.", "A leek.")}


@pytest.mark.parametrize("votes", [[1, 7, 0], ["B", "b", "A"], [1, 1, 0, 1], [2, 2, 1, 2, 1, 2, 3]])
def test_votes_over_several_replies_are_counted(autorule, votes):
    row = {"prompt": "Which?", "responses": ["One.", "Two.", "Three."], "votes": votes}
    found = autorule("data", "export", write_rows("votes.jsonl", [row])).rows
    assert sides(found) == {("Two.", "Three.")}


def test_votes_that_could_be_counts_or_picks_are_refused(autorule):
    row = {"prompt": "Which?", "responses": ["One.", "Two.", "Three."], "votes": [2, 0, 1]}
    file = write_rows("votes.jsonl", [row])
    assert "--map scores=votes" in autorule("data", "export", file, expect=2).err
    assert sides(autorule("data", "export", file, "--map=scores=votes").rows) == {("One.", "Two.")}


@pytest.mark.parametrize("before", [0, 400])
def test_a_nul_in_a_sheet_is_named(autorule, before):
    lines = "".join(f"Question {n},Yes,No\n" for n in range(before))
    Path("pairs.csv").write_text(f"prompt,chosen,rejected\n{lines}Why?,Bec\0ause,No\n")
    said = autorule("data", "export", "pairs.csv", expect=2).err
    assert f"line {before + 2} holds a NUL" in said


@pytest.mark.parametrize("command", [["data", "export"], ["score", "--rules=r.json", "--input"]])
def test_a_column_nested_too_deep_is_refused(autorule, command):
    Path("r.json").write_text('[{"text": "It has text.", "check": {"min_chars": 1}}]')
    start = '{"prompt": "Q", "chosen": "A", "rejected": "B", "response": "A", "more": '
    Path("deep.jsonl").write_text(start + '{"a": [' * 150 + "1" + "]}" * 150 + "}\n")
    assert "line 1 is nested over 100 deep" in autorule(*command, "deep.jsonl", expect=2).err
