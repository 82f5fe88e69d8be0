"""Runs and configs of format 1, with the keys that format 2 retired."""

import shutil
from pathlib import Path

import pytest
import yaml
from conftest import REPOSITORY, RULES_ALONE, read_json, read_rows, sets
from servers import reasoning_teacher

from autorule import Reward, UsageError
from autorule.core.config import Config
from autorule.pipeline.settings import load_config

RETIRED = {
    "reward.excess_length": 1.8, "reward.charge_padding": True, "reward.length_in": "letters",
    "reward.fluency": 0.4, "reward.risk_seeking": 1, "reward.favour_unmet": True,
    "grpo.distinct": True, "grpo.shortened": 1, "grpo.stop_at_score": 0.85,
}  # fmt: skip


@pytest.fixture
def stored():
    """Made by commit 81de775. `run` is finished, and `stopped` has one step of two."""
    shutil.copytree(REPOSITORY / "tests/fixtures/retired-1", ".", dirs_exist_ok=True)


def test_a_finished_run_stays_finished_and_is_not_rewritten(autorule, stored):
    before = Path("run/config.yaml").read_text()
    assert Config.load("run/config.yaml").retired == RETIRED
    for flags in (["--config=settings.yaml"], ["--config=quickstart.yaml"], []):
        assert autorule("run", *flags, "--out=run").err.count("already finished") == 7
    assert Path("run/config.yaml").read_text() == before


def test_its_verdicts_come_from_its_cache(autorule, stored, monkeypatch):
    monkeypatch.setattr("autorule.judge.backends.entailment.EntailmentJudge.judge", None)
    result = autorule("score", "--config=run/config.yaml", "--input=run/eval/outputs.jsonl")
    kept = [(row["verdicts"], row["score"]) for row in read_rows("run/eval/outputs.jsonl")]
    assert [(row["verdicts"], row["score"]) for row in result.rows] == kept
    assert "reward.fluency" in result.err


def test_its_model_card_still_says_how_it_was_trained(autorule, stored):
    shutil.rmtree("run/eval")
    autorule("eval", "--out=run")
    assert "| reward.fluency | 0.4 |" in Path("run/grpo/model/README.md").read_text()
    assert Config.load("run/config.yaml").retired == RETIRED


@pytest.mark.parametrize("flags", [[], ["--config=grpo.yaml"], ["--dry-run"]])
def test_resuming_needs_the_changes_to_be_accepted(autorule, stored, flags):
    said = autorule("train", "--out=stopped", *flags, expect=2).err
    for text in (*RETIRED, "reward.relative_length", "--accept-changes", "CHANGELOG.md"):
        assert text in said
    assert len(read_rows("stopped/grpo/metrics.jsonl")) == 1


def test_once_accepted_it_resumes_in_format_2(autorule, stored):
    assert "Resuming" in autorule("train", "--out=stopped", "--accept-changes").err
    assert [row["step"] for row in read_rows("stopped/grpo/metrics.jsonl")] == [1, 2]
    record = read_json("stopped/grpo/stage.json")
    assert "reward.fluency is retired, and was 0.4" in record["accepted_changes"]
    assert (record["counts"]["responses"], record["counts"]["imputed"]) == (8, 0)
    saved = yaml.safe_load(Path("stopped/config.yaml").read_text())
    assert (saved["format"], "retired" in saved, "fluency" in saved["reward"]) == (2, False, False)
    assert "already finished" in autorule("train", "--out=stopped").err


def test_turning_the_keys_off_does_not_hide_that_a_checkpoint_used_them(autorule, stored):
    off = sets(**dict.fromkeys(RETIRED))
    assert "grpo.distinct" in autorule("train", "--out=stopped", *off, expect=2).err


@pytest.mark.parametrize("key", RETIRED)
def test_starting_is_refused_before_any_stage_runs(train, key):
    assert key in train(*sets(**{key: RETIRED[key]}), expect=2).err
    assert not Path("run").exists()


def test_a_retired_key_that_is_off_needs_no_step(train):
    train(*RULES_ALONE, *sets(reward={"fluency": 0, "length_in": "tokens"}, grpo__distinct=False))


def test_a_users_trainer_is_refused_too(stored):
    rollout = {"prompts": ["Hi"], "completions": ["Hello."], "completion_ids": [[5, 6]]}
    with pytest.raises(UsageError, match=r"(?s)reward\.fluency.*CHANGELOG\.md"):
        Reward.from_config("run/config.yaml")(**rollout)
    assert Reward.from_config("run/config.yaml", dict.fromkeys(RETIRED))(**rollout) != [None]


def test_a_bundled_config_gives_a_run_only_what_it_has_not_used(
    autorule, serve, rules_file, entailment_model
):
    flags = ["--out=run", "--dataset=helpdesk", "--teacher-url", serve(reasoning_teacher).url]
    autorule("extract", *flags, "--pairs=4", *sets(data__max_test=4))
    again = autorule("extract", "--config=tutoring.yaml", "--out=run").err
    assert "already finished" in again
    assert "keeps its own settings" in again

    judge = ["--judge", entailment_model, *sets(audit__probe_prompts=0, reward__alpha=3)]
    autorule("audit", "--out=run", *judge)
    kept, named = load_config("tutoring.yaml", {"out": "run"}), Config.load("tutoring.yaml")
    assert (kept.extract.pairs, kept.judge.model) == (4, entailment_model)
    assert (kept.reward.alpha, kept.reward.floor) == (3, None)
    assert (kept.grpo, kept.reward.relative_length) == (named.grpo, named.reward.relative_length)
