"""What an earlier release stored still opens."""

import re
import shutil
from pathlib import Path

import pytest
from conftest import REPOSITORY, read_rows
from servers import reasoning_teacher

from autorule import RuleSet
from autorule.core.run import Run
from autorule.training.loop import Checkpoints

STORED_STAGES = 7


@pytest.fixture(
    autouse=True,
    params=sorted((REPOSITORY / "tests/fixtures").glob("format-*")),
    ids=lambda p: p.name,
)
def stored(request, empty_directory):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


def test_a_stored_run_is_still_finished(autorule):
    result = autorule("run", "--config=settings.yaml", "--out=run")
    assert result.err.count("already finished") == STORED_STAGES
    assert "The reply thanks the user" in Path("run/report.html").read_text()
    assert '"n": 2' in autorule("winrate", "run/eval/judgments.jsonl", "--json").out
    assert Checkpoints(Run("run").stage("grpo")).counts["responses"] == 8


def test_a_report_reads_how_a_stored_run_ended_if_that_was_recorded(autorule):
    autorule("report", "run")
    assert "GRPO stopped" not in Path("run/report.html").read_text()
    shutil.copy(REPOSITORY / "tests/fixtures/ending-1/metrics.json", "run/grpo")
    autorule("report", "run")
    assert "GRPO stopped after 4 of 20 steps" in Path("run/report.html").read_text()


def test_a_stored_run_continues_from_anywhere_without_its_prompts(autorule, monkeypatch):
    shutil.rmtree("prompts")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert autorule("run", "--out=../run").err.count("already finished") == STORED_STAGES
    assert "keeps its split" in autorule("train", "--out=../run", "--set=seed=1", expect=2).err


def test_a_stored_extraction_that_was_cut_short_repeats_no_call(autorule, serve):
    shutil.rmtree("prompts")
    Path("run/extract/stage.json").rename("run/extract/started.json")
    before = RuleSet.load("run/extract/rules.yaml").hash
    server = serve(reasoning_teacher)
    autorule("extract", "--out=run", "--teacher-url", server.url)
    assert not server.requests
    assert RuleSet.load("run/extract/rules.yaml").hash == before


def test_a_stored_run_gives_its_rewards_from_its_cache(autorule, monkeypatch):
    monkeypatch.setattr("autorule.judge.backends.entailment.EntailmentJudge.judge", None)
    rows = autorule("score", "--config=run/config.yaml", "--input=run/eval/outputs.jsonl").rows
    stored = [row["reward"] for row in read_rows("run/eval/outputs.jsonl")]
    assert [row["reward"] for row in rows] == pytest.approx(stored, abs=1e-2)


def test_stored_rule_files_keep_their_hashes():
    child = RuleSet.load("run/select/rules.yaml")
    assert child.parent == RuleSet.load("run/extract/rules.yaml").hash
    assert child.hash == Run("run").stage("grpo").record()["inputs"]["rules"]
    assert child.selection.judge.startswith("judge@")


@pytest.mark.parametrize("file", ["settings.yaml", "run/select/rules.yaml", "run/sft/stage.json"])
def test_a_newer_format_is_refused_with_the_fix(autorule, file):
    text = Path(file).read_text()
    Path(file).write_text(re.sub(r'(format"?: )\d', r"\g<1>99", text))
    assert (
        "upgrade AutoRule" in autorule("run", "--config=settings.yaml", "--out=run", expect=2).err
    )
