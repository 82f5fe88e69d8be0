"""`data review` and `rank`, and the user's own columns."""

import datetime
from pathlib import Path

import pytest
from conftest import assistant, sets, user, write_rows
from datasets import Dataset, load_dataset
from servers import Http, chat_judge, last_message
from trl import DPOConfig, DPOTrainer

RULES = """
- {id: alpha, text: The reply says alpha., weight: 3}
- {id: beta, text: The reply says beta.}
- {id: leak, text: The reply says secret., kind: veto}
"""
PAIRS = [
    {"Row ID": 1, "rater": "ann", "prompt": "One", "chosen": "alpha beta", "rejected": "plain"},
    {"Row ID": 2, "rater": "bo", "prompt": "Two", "chosen": "beta", "rejected": "alpha"},
    {"Row ID": 3, "rater": "bo", "prompt": "Three", "chosen": "plain", "rejected": "beta"},
    {"Row ID": 4, "rater": "ann", "prompt": "Four", "chosen": "alpha", "rejected": "alpha too"},
    {"Row ID": 5, "rater": "ann", "prompt": "Five", "chosen": "same", "rejected": "same"},
    {"Row ID": 6, "rater": "", "prompt": "Six", "chosen": "alpha secret", "rejected": "plain"},
    {"Row ID": 7, "rater": "ann", "prompt": "One", "chosen": "alpha beta", "rejected": "plain"},
]


@pytest.fixture
def judged(autorule, serve):
    Path("rules.yaml").write_text(RULES)
    judge = serve(lambda body: Http(400) if "fails" in last_message(body) else chat_judge(body))

    def run(*command, expect=0):
        return autorule(*command, "--rules=rules.yaml", "--judge-url", judge.url, expect=expect)

    run.requests = judge.requests
    return run


def ids(result):
    return [row["Row ID"] for row in result.rows]


def test_every_row_comes_back_with_the_likeliest_mistakes_first(judged):
    result = judged("data", "review", write_rows("pairs.jsonl", PAIRS), "--by=rater")
    found = [(row["Row ID"], row["margin"], row["deciding_rules"]) for row in result.rows]
    assert found == [
        (6, -1, ["leak"]),
        (2, -0.5, ["alpha"]),
        (3, -0.25, ["beta"]),
        (4, 0, []),
        (1, 1, ["alpha", "beta"]),
        (7, 1, ["alpha", "beta"]),
        (5, None, []),
    ]
    assert all(row.items() >= PAIRS[row["Row ID"] - 1].items() for row in result.rows)
    lines = [line.split() for line in result.err.splitlines()]
    assert ["ann", "2", "0", "1", "1", "83%"] in [line[:6] for line in lines]
    assert ["bo", "0", "2", "0", "0", "0%"] in [line[:6] for line in lines]


def test_rows_are_filtered_or_relabelled(judged, autorule):
    models = {"chosen_model": "x", "rejected_model": "y"}
    review = ["data", "review", write_rows("pairs.jsonl", [row | models for row in PAIRS])]
    assert ids(judged(*review, "--keep=agree")) == [1, 7]
    assert ids(judged(*review, "--keep=disagree", "--min-margin=0.5")) == [6, 2]
    assert ids(judged(*review, "--keep=agree", "--keep=tied", "--min-margin=0.5")) == [3, 4, 1, 7]

    mended = judged(*review, "--relabel", "--min-margin=0.5").rows
    assert [row["relabelled"] for row in mended] == [True, True, False, False, False, False]
    assert (mended[1]["chosen"], mended[1]["chosen_model"]) == ([assistant("alpha")], "y")
    again = judged("data", "review", write_rows("mended.jsonl", mended), "--keep=disagree")
    assert [(row["Row ID"], row["input_margin"]) for row in again.rows] == [(3, -0.25)]


def test_a_sheet_of_votes_keeps_its_form_and_a_failure_is_no_margin(judged):
    Path("votes.csv").write_text(
        "Week 3\nid;Question;Answer A;Answer B;Winner\n"
        "a;One;alpha;plain;B\nb;Two;alpha;plain;A\nc;Three;it fails;plain;A\n"
    )
    assert "no row has" in judged("data", "review", "votes.csv", "--by=rater", expect=2).err
    assert not judged.requests
    first, second, third = judged("data", "review", "votes.csv").rows
    assert (first["id"], first["Winner"], first["margin"], second["margin"]) == (
        "a",
        "B",
        -0.75,
        0.75,
    )
    assert (third["margin"], third["unscored"][:8]) == (None, "HTTP 400")


def test_own_columns_survive_in_score_and_export(judged, autorule):
    own = {"Row ID": 9, "day": datetime.date(2026, 1, 2), "grade": float("nan"), "label": "x"}
    Dataset.from_list([PAIRS[0] | own]).to_parquet("pairs.parquet")
    (row,) = autorule("data", "export", "pairs.parquet").rows
    assert row == {
        "Row ID": 9, "rater": "ann", "day": "2026-01-02", "grade": None, "input_label": "x",
        "prompt": [user("One")], "chosen": [assistant("alpha beta")],
        "rejected": [assistant("plain")],
    }  # fmt: skip

    reply = {"Row ID": "half \ud83d", "score": "mine", "prompt": "Hi", "response": "alpha"}
    (row,) = judged("score", "--input", write_rows("replies.jsonl", [reply])).rows
    assert (row["Row ID"], row["input_score"], row["score"]) == ("half \ud83d", "mine", 0.75)


GROUPS = [
    {"id": 1, "prompt": "One", "responses": ["beta", "alpha beta", "alpha beta secret", "plain"]},
    {"id": 2, "prompt": "Two", "responses": ["plain", "beta"]},
    {"id": 3, "prompt": "Three", "responses": ["alpha", "alpha too"]},
    {"id": 4, "prompt": "Four", "responses": ["alpha fails", None, "plain"]},
    {"id": 5, "prompt": "Five", "responses": []},
]


def test_the_best_reply_is_picked(judged):
    rows = judged("rank", "--input", write_rows("groups.jsonl", GROUPS)).rows
    assert [row["best"] for row in rows] == [1, 1, 0, 2, None]
    assert rows[0] == GROUPS[0] | {"scores": [0.25, 1, -1, 0], "best": 1}
    assert rows[3]["scores"] == [None, None, 0]

    Path("groups.csv").write_text("Prompt,Response 2,Response 1,Response 10\nOne,alpha,beta,\n")
    Path("lists.csv").write_text("prompt,completions\nOne,\"['beta', 'alpha', None]\"\n")
    for sheet in ("groups.csv", "lists.csv"):
        assert judged("rank", "--input", sheet).rows[0]["scores"] == [0.25, 0.75, None]
    lone = write_rows("lone.jsonl", [{"prompt": "One", "responses": "alpha"}])
    assert "must be a list" in judged("rank", "--input", lone, expect=2).err


@pytest.mark.parametrize("is_chat", [False, True])
def test_ranked_pairs_train_with_dpo_as_they_are(judged, chat_model, is_chat):
    groups = [GROUPS[0] | {"prompt": [user("One")] if is_chat else "One"}, *GROUPS[1:]]
    command = ["rank", "--input", write_rows("groups.jsonl", groups), "--pairs"]
    result = judged(*command, expect=1)  # The judge fails on one of a prompt's two replies.
    assert "The output is incomplete" in result.err
    assert [(row["id"], row["margin"]) for row in result.rows] == [(1, 2), (2, 0.25)]
    assert result.rows[1]["chosen"] == ([assistant("beta")] if is_chat else "beta")
    assert [row["id"] for row in judged(*command, "--min-margin=0.3", expect=1).rows] == [1]

    Path("dpo.jsonl").write_text(result.out)
    pairs = load_dataset("json", data_files="dpo.jsonl", split="train", cache_dir="cache")
    settings = DPOConfig("dpo", max_steps=1, use_cpu=True, bf16=False, report_to="none")
    trained = DPOTrainer(chat_model, args=settings, train_dataset=pairs).train()
    assert trained.training_loss == pytest.approx(0.693, abs=0.01)


def test_a_reward_model_counts_in_rank_and_not_in_review(judged, cross_encoder):
    model = sets(reward_model__model=cross_encoder, dtype="float32")
    replies = [{"prompt": "Three", "response": text} for text in GROUPS[2]["responses"]]
    scored = judged("score", "--input", write_rows("replies.jsonl", replies), *model).rows
    (row,) = judged("rank", "--input", write_rows("group.jsonl", GROUPS[2:3]), *model).rows
    assert row["scores"] == pytest.approx([each["reward"] for each in scored])
    review = ["data", "review", write_rows("pairs.jsonl", PAIRS)]
    assert judged(*review, *model).rows == judged(*review).rows
