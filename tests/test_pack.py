"""A packed reward gives its run's numbers anywhere."""

import shutil
from pathlib import Path

import pytest
from conftest import REPOSITORY, read_rows, sets, write_rows
from huggingface_hub import ModelCard

from autorule import Reward

PROMPTS = ["How do I reset my router?"] * 3
REPLIES = ["Thanks. Press the button.", "alpha " * 40, "No."]


def test_it_works_where_its_run_and_models_are_gone(
    train, autorule, entailment_model, cross_encoder
):
    judge, base = (
        shutil.copytree(each, f"models/{n}")
        for n, each in enumerate((entailment_model, cross_encoder))
    )
    terms = sets(
        reward={
            "relative_length": 1,
            "floor": 0.1,
            "credit_truncated": False,
            "probabilities": True,
        }
    )
    train("--judge", judge, *sets(rm__base=base, grpo__trainer__max_completion_length=16), *terms)
    wanted = Reward.from_config("run/config.yaml").score(PROMPTS, REPLIES)
    autorule("pack", "run", "--out=packed")
    assert "is not empty" in autorule("pack", "run", "--out=packed", expect=2).err
    for folder in ("run", "models"):
        shutil.rmtree(folder)
    moved = Path(shutil.move("packed", "elsewhere/mine"))

    assert Reward.from_config(moved / "config.yaml").score(PROMPTS, REPLIES) == wanted
    rows = [{"prompt": p, "response": r} for p, r in zip(PROMPTS, REPLIES, strict=True)]
    scored = autorule(
        "score", "--config", moved / "config.yaml", "--input", write_rows("r.jsonl", rows)
    )
    assert [row["reward"] for row in scored.rows] == pytest.approx(
        [row["reward"] for row in wanted]
    )
    assert "Warning" not in scored.err
    assert ModelCard.load(moved / "README.md").data.tags == ["autorule", "reward-model"]
    for file in filter(Path.is_file, moved.rglob("*")):
        assert file.suffix not in (".bin", ".pt", ".jsonl")
        assert str(Path.cwd()).encode() not in file.read_bytes()


def test_a_stored_pack_scores_as_it_did(autorule):
    folder = REPOSITORY / "tests/fixtures/packed-1"
    rows = autorule(
        "score", "--config", folder / "config.yaml", "--input", folder / "scores.jsonl"
    ).rows
    assert [row["reward"] for row in rows] == pytest.approx(
        [row["reward"] for row in read_rows(folder / "scores.jsonl")]
    )


def test_a_folder_that_holds_no_run_is_refused(autorule):
    assert "holds no run" in autorule("pack", ".", "--out=packed", expect=2).err
