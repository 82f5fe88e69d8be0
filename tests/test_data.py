import json
from pathlib import Path

import planted
import pyarrow
import pytest
from conftest import assistant, user, write_rows
from pyarrow import parquet

from autorule.core.config import DataConfig
from autorule.data import dataset_name, load_splits


def load(source, seed=0, **settings):
    return load_splits(DataConfig(source=str(source), **settings), seed)


def all_pairs(splits):
    return splits.train.pairs + splits.select.pairs + splits.test.pairs


def write_hub_copy(name, **splits):
    """`datasets` looks for a folder with the data set's name before it asks the Hub."""
    Path(name).mkdir(parents=True)
    for split, rows in splits.items():
        parquet.write_table(pyarrow.Table.from_pylist(rows), f"{name}/{split}.parquet")
    files = [{"split": split, "path": f"{split}.parquet"} for split in splits]
    card = json.dumps({"configs": [{"config_name": "default", "data_files": files}]})
    Path(name, "README.md").write_text(f"---\n{card}\n---\n")


def test_the_split_is_by_prompt_seeded_and_capped():
    rows = [{"prompt": f"Q{n % 200}", "chosen": f"A{n}", "rejected": "B"} for n in range(400)]
    splits = load(write_rows("pairs.jsonl", rows))
    parts = (splits.train, splits.select, splits.test)

    assert sum(len(part.prompts) for part in parts) == 200
    assert all(20 <= len(part.pairs) <= 110 for part in parts[1:])
    assert load(write_rows("reversed.jsonl", rows[::-1])).train.pairs == splits.train.pairs
    assert load("pairs.jsonl", seed=1).test.pairs != splits.test.pairs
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
    assert by_question["Q85"].columns["chosen"] == (assistant("b1"),)
    assert by_question["Q91"].rejected_response.context == (
        user("Q91"),
        assistant("b1"),
        user("More?"),
    )
    assert (splits.test.prompts, len(splits.test.pairs)) == (((user("Q86"),),), 8)


def test_any_hub_id_loads():
    row = {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]}
    write_hub_copy("someone/their-pairs", train=[row], test=[row | {"prompt": [user("Other")]}])
    splits = load("someone/their-pairs", select_share=0)
    assert (splits.name, splits.test.prompts) == ("their-pairs", ((user("Other"),),))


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


@pytest.mark.parametrize("name", ["helpdesk", "word-problems", "ultrafeedback", "mt-bench"])
def test_a_users_own_folder_comes_before_a_name_of_ours(autorule, name):
    write_rows(f"{name}/pairs.jsonl", [{"prompt": "Q", "chosen": "A", "rejected": "B"}])
    assert f"{name}: 1 rows" in autorule("data", "inspect", name).out


def test_a_run_named_like_the_bundled_pairs_is_not_read_as_data(autorule):
    rules = planted.word_rules("sorry")
    for _ in range(2):
        assert (
            "held-out pairs of helpdesk"
            in autorule("audit", "--rules", rules, "--dataset=helpdesk", "--out=helpdesk").out
        )
