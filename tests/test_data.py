import json
from pathlib import Path

import pyarrow
import pytest
from conftest import REPOSITORY, write_rows
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from autorule import UsageError
from autorule.config import DataConfig
from autorule.data import dataset_name, load_splits
from autorule.data.layouts import to_example

SHARED_DATA = REPOSITORY.parent / "shared" / "data"


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def load(source, seed=0, **settings):
    return load_splits(DataConfig(source=str(source), **settings), seed)


def all_pairs(splits):
    return splits.train.pairs + splits.select.pairs + splits.test.pairs


def unsplit(source):
    return load(source, select_share=0, test_share=0)


def write_hub_copy(name, **splits):
    """`datasets` looks for a folder with the data set's name before it asks the Hub."""
    Path(name).mkdir(parents=True)
    for split, rows in splits.items():
        parquet.write_table(pyarrow.Table.from_pylist(rows), f"{name}/{split}.parquet")
    files = [{"split": split, "path": f"{split}.parquet"} for split in splits]
    card = json.dumps({"configs": [{"config_name": "default", "data_files": files}]})
    Path(name, "README.md").write_text(f"---\n{card}\n---\n")


LAYOUTS = {
    "standard": {"prompt": "Sky colour?", "chosen": "Blue.", "rejected": "Brown."},
    "standard, implicit": {"chosen": "Sky colour? Blue.", "rejected": "Sky colour? Brown."},
    "conversational": {
        "prompt": [user("Sky colour?")],
        "chosen": [assistant("Blue.")],
        "rejected": [assistant("Brown.")],
    },
    "conversational, implicit": {
        "chosen": [user("Sky colour?"), assistant("Blue.")],
        "rejected": [user("Sky colour?"), assistant("Brown.")],
    },
    "prompt repeated": {
        "prompt": "Sky colour?",
        "chosen": [user("Sky colour?"), assistant("Blue.")],
        "rejected": [user("Sky colour?"), assistant("Brown.")],
    },
    "transcript": {
        "chosen": "\n\nHuman: Sky colour?\n\nAssistant: Blue.",
        "rejected": "\n\nHuman: Sky colour?\n\nAssistant: Brown.",
    },
}


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_and_file_type_gives_the_same_pair(row, suffix):
    write_rows("pairs.jsonl", [row])
    Path("pairs.json").write_text(json.dumps([row], indent=2), encoding="utf-8-sig")
    parquet.write_table(pyarrow.Table.from_pylist([row]), "pairs.parquet")

    (pair,) = unsplit(f"pairs.{suffix}").train.pairs

    assert pair.prompt == (user("Sky colour?"),)
    assert (pair.chosen, pair.rejected) == ((assistant("Blue."),), (assistant("Brown."),))


turn_text = st.text("ab \n:", min_size=1).map(lambda text: f"x{text}x")


@given(st.lists(turn_text, min_size=2, max_size=8).filter(lambda turns: len(turns) % 2 == 0))
def test_a_transcript_splits_back_into_its_turns(turns):
    speakers = ["Human", "Assistant"] * 4
    chosen = "".join(f"\n\n{who}: {text}" for who, text in zip(speakers, turns, strict=False))
    pair = to_example({"chosen": chosen, "rejected": chosen + " more"}, "row")
    assert [message["content"] for message in pair.prompt + pair.chosen] == turns


def test_rows_without_a_preference_are_dropped_and_counted():
    good = LAYOUTS["standard"]
    rows = [good, good, good | {"rejected": "Blue."}, good | {"chosen": " "}]
    rows.append(good | {"prompt": "Other", "score_chosen": 3, "score_rejected": 3})
    splits = unsplit(write_rows("pairs.jsonl", rows))
    assert len(splits.train.pairs) == 1
    assert splits.dropped == {
        "repeated": 1,
        "with identical replies": 1,
        "with an empty reply": 1,
        "tied": 1,
    }


def test_the_split_is_by_prompt_seeded_and_capped():
    rows = [{"prompt": f"Q{n % 200}", "chosen": f"A{n}", "rejected": "B"} for n in range(400)]
    splits = load(write_rows("pairs.jsonl", rows))
    parts = (splits.train, splits.select, splits.test)

    assert sum(len(part.prompts) for part in parts) == 200
    assert all(20 <= len(part.pairs) <= 60 for part in parts[1:])
    assert load(write_rows("reversed.jsonl", rows[::-1])).train == splits.train
    assert load("pairs.jsonl", seed=1).test != splits.test
    capped = load("pairs.jsonl", max_test=6)
    assert capped.test.pairs == splits.test.pairs[:6]
    assert len(all_pairs(capped)) == 400


def test_ultrafeedback_gets_the_papers_filter_and_keeps_its_test_split(chat_model):
    def row(prompt, reply="Good.", score=8.0):
        chosen = [user(prompt), assistant(reply)]
        return {
            "prompt": prompt, "prompt_id": "0", "chosen": chosen, "messages": chosen,
            "rejected": [user(prompt), assistant("Bad.")],
            "score_chosen": score, "score_rejected": 5.0,
        }  # fmt: skip

    train = [row("kept"), row("tied", score=5.0), row("long", "word " * 600)]
    train += [row("sure", "Yes. Confidence: 90%"), row("in both")]
    write_hub_copy(
        "HuggingFaceH4/ultrafeedback_binarized",
        train_prefs=train, train_sft=[row("sft")], test_prefs=[row("in both")],
    )  # fmt: skip

    splits = load("ultrafeedback", filter_tokenizer=chat_model, select_share=0)

    assert splits.train.prompts == ((user("kept"),),)
    assert splits.test.prompts == ((user("in both"),),)
    assert splits.dropped.total() == 4


def test_mt_bench_is_split_by_question():
    def vote(question, winner, turn=1, tag=""):
        sides = {
            f"conversation_{side}": [
                user(f"Q{question}"), assistant(f"{side}1{tag}"),
                user("More?"), assistant(f"{side}2"),
            ]
            for side in "ab"
        }  # fmt: skip
        labels = {"model_a": "m", "model_b": "n", "winner": winner, "judge": "expert_0"}
        return {"question_id": question, "turn": turn, **labels, **sides}

    votes = [vote(85, "model_b"), vote(91, "model_a", turn=2), vote(82, "tie")]
    votes += [vote(86, "model_a", tag=str(n)) for n in range(11)]
    write_hub_copy("lmsys/mt_bench_human_judgments", human=votes, gpt4_pair=[vote(83, "model_a")])

    splits = load("mt-bench", select_share=0)

    by_question = {pair.prompt[0]["content"]: pair for pair in splits.train.pairs}
    assert by_question.keys() == {"Q85", "Q91"}
    assert by_question["Q85"].chosen == (assistant("b1"),)
    assert by_question["Q91"].rejected_response.prompt == (
        user("Q91"),
        assistant("b1"),
        user("More?"),
    )
    assert (splits.test.prompts, len(splits.test.pairs)) == (((user("Q86"),),), 8)


def test_any_hub_id_loads():
    row = LAYOUTS["conversational"]
    write_hub_copy("someone/their-pairs", train=[row], test=[row | {"prompt": [user("Other")]}])
    splits = load("someone/their-pairs", select_share=0)
    assert (splits.name, splits.test.prompts) == ("their-pairs", ((user("Other"),),))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n{"prompt": oops}\n', "line 2 is not valid JSON"),
        (b'{"question": "a", "good": "b"}', "found the columns question, good"),
        (b'{"prompt": "a", "chosen": null, "rejected": "b"}', "line 1, chosen: expected text"),
        (b'{"prompt": [{"from": "human"}]}', "needs a `role`"),
        (b'{"prompt": "a"}\n{"prompt": "a", "chosen": "b", "rejected": "c"}', "are mixed"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b"", "Nothing is left to train on"),
    ],
)
def test_bad_files_name_the_cause(content, message):
    Path("pairs.jsonl").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load("pairs.jsonl")


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("mt-bench", "mt-bench"),
        ("a/b.v2", "b.v2"),
        ("my chats.jsonl", "my-chats"),
        ("uf/train.jsonl", "uf"),
    ],
)
def test_dataset_names(source, name):
    assert dataset_name(source) == name


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the real data is not beside the checkout")
def test_real_ultrafeedback_keeps_its_winners():
    file = SHARED_DATA / "ultrafeedback" / "train.jsonl"
    rows = [json.loads(line) for line in file.read_text().split("\n") if line]
    winners = {row["chosen"][-1]["content"] for row in rows}
    splits = load(file)
    assert all(pair.chosen_response.text in winners for pair in all_pairs(splits))
    assert len(all_pairs(splits)) + splits.dropped.total() == len(rows)
