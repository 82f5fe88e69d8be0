"""A run keeps its settings and its split, from any folder and wherever it is moved."""

import shlex
import shutil
from pathlib import Path

import pytest
import servers
import yaml
from conftest import RULES_ALONE, read_json, read_rows, sets, write_rows

from autorule import RuleSet
from autorule.core.models import Pretrained

COLUMNS = ["--map=prompt=ask,chosen=first,rejected=second"]


def saved(run="run"):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def next_command(result):
    last = result.err.strip().splitlines()[-1]
    assert last.startswith("Next: autorule ")
    return shlex.split(last)[2:]


def write_pairs(count, path="pairs.jsonl", topic="Question"):
    rows = [
        {"ask": f"{topic} {n}?", "first": f"Well, thank the user {n}.", "second": f"No {n}."}
        for n in range(count)
    ]
    return write_rows(path, rows)


@pytest.fixture
def extract(autorule, serve):
    def run(*arguments, count=300):
        teacher = serve(servers.reasoning_teacher).url
        data = ["--dataset", write_pairs(count), *COLUMNS]
        command = ["extract", *data, "--pairs=6", "--teacher-url", teacher, "--out=run"]
        return autorule(*command, *arguments)

    return run


@pytest.fixture
def judge(serve):
    return serve(servers.chat_judge)


@pytest.fixture
def small_defaults(tiny_config):
    """Stands in for `grpo.yaml`, whose data section would split the pairs another way."""
    Path("pipelines").mkdir()
    shutil.move(tiny_config, "pipelines/grpo.yaml")


def test_each_command_names_the_next_and_none_loses_a_setting(
    autorule, extract, judge, small_defaults
):
    command = next_command(extract())
    split, names = read_json("run/split.json"), [command[0]]
    command = next_command(autorule(*command, "--judge-url", judge.url))
    while names[-1] != "report":
        names.append(command[0])
        command = next_command(autorule(*command))
        assert read_json("run/split.json") == split
        assert saved()["judge"]["url"] == judge.url
        assert saved()["data"]["map"]["chosen"] == "first"

    assert names == ["select", "audit", "train", "eval", "report"]
    assert shlex.join(["autorule", *command]) in Path("run/report.html").read_text()
    assert len(autorule("score", "--config=run/config.yaml", "--input=replies.jsonl").rows) == 3
    assert read_json("run/sft/stage.json")["inputs"]["pairs"] == split["train"]
    assert [row["pair"] for row in read_rows("run/audit/verdicts.jsonl")] == split["test"]
    assert RuleSet.load("run/grpo/rules.yaml").hash == RuleSet.load("run/select/rules.yaml").hash
    assert autorule("run", "--out=run").err.count("already finished") == 7


def test_a_bundled_config_brings_its_training_settings_but_not_its_data(
    autorule, extract, judge, chat_model, cross_encoder
):
    extract(*sets(judge__url=judge.url, device="cpu"))
    split = read_json("run/split.json")
    models = sets(policy__model=chat_model, rm__base=cross_encoder, sft__trainer__max_steps=1)
    autorule("train", "--config=grpo.yaml", "--out=run", "--stage=sft", *models)
    assert read_json("run/sft/stage.json")["inputs"]["pairs"] == split["train"]
    assert (saved()["sft"]["lora"]["rank"], saved()["judge"]["url"]) == (8, judge.url)


@pytest.mark.parametrize("command", ["select", "audit", "train", "eval", "run"])
@pytest.mark.parametrize("change", ["data.test_share=0.02", "data.max_select=5", "seed=1"])
def test_no_command_can_change_the_split(autorule, extract, judge, small_defaults, command, change):
    extract(*sets(judge__url=judge.url))
    before = saved()
    result = autorule(command, "--out=run", f"--set={change}", expect=2)
    assert "keeps its split" in result.err
    assert change.partition("=")[0] in result.err
    assert saved() == before


def test_other_or_changed_data_are_never_used_silently(autorule, extract, judge):
    extract(*sets(judge__url=judge.url))
    other = write_pairs(100, "other.jsonl", "Another")
    assert "Only this command" in autorule("audit", "--out=run", "--dataset", other).err
    assert saved()["data"]["source"].endswith("pairs.jsonl")
    write_pairs(320)
    assert "have changed" in autorule("select", "--out=run").err


def test_a_new_url_drops_the_old_replicas(autorule, extract, judge, serve):
    old = [serve(servers.chat_judge) for _ in range(2)]
    extract(*sets(judge__url=",".join(server.url for server in old)))
    autorule("select", "--out=run", "--judge-url", judge.url)
    assert [server.requests for server in old] == [[], []]
    assert saved()["judge"]["replicas"] == []


def test_naming_an_entailment_judge_drops_the_url(autorule, extract, judge, entailment_model):
    extract(*sets(judge__url=judge.url, data__max_test=4))
    autorule("audit", "--out=run", "--judge", entailment_model, *sets(audit__probe_prompts=0))
    assert read_json("run/audit/metrics.json")["judge"]["name"].startswith("nli@")
    assert not judge.requests


def test_rules_that_were_brought_are_selected_and_then_trained_on(autorule, judge, small_defaults):
    Path("mine.txt").write_text("The reply says thank.\nThe reply says zebra.\n")
    data = ["--dataset", write_pairs(300), *COLUMNS]
    autorule("select", *data, "--rules=mine.txt", "--judge-url", judge.url, "--out=run")
    assert "already finished" in autorule("select", "--out=run").err
    autorule("train", "--out=run", *RULES_ALONE)
    assert [r.text for r in RuleSet.load("run/grpo/rules.yaml").rules] == ["The reply says thank."]


@pytest.mark.parametrize("with_data", [False, True], ids=["alone", "with its project"])
def test_a_run_works_from_another_folder_after_a_move(
    autorule, tiny_config, rules_file, monkeypatch, tmp_path, with_data
):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    shutil.copy(tmp_path / rules_file, ".")
    data = ["--dataset", write_pairs(60), *COLUMNS, "--rules", rules_file]
    lora = sets(grpo__lora={"rank": 2})
    autorule("train", "--config", tmp_path / tiny_config, *data, *lora, "--out=run")
    monkeypatch.chdir(tmp_path)
    shutil.move("project" if with_data else "project/run", "moved")
    run = "moved/run" if with_data else "moved"

    assert autorule("train", "--out", run).err.count("already finished") == 3
    autorule("eval", "--out", run)
    assert Pretrained(f"{run}/grpo/adapter").causal_model("float32").config.model_type == "llama"
    assert len(autorule("score", f"--config={run}/config.yaml", "--input=replies.jsonl").rows) == 3
    assert not Path("project/run").exists()


def test_few_pairs_are_warned_of_before_any_call(autorule, extract, judge):
    inspected = autorule("data", "inspect", write_pairs(150), *COLUMNS)
    assert "too few" in inspected.out
    assert "select.strict=false" in inspected.out
    assert (
        autorule(*next_command(inspected)[:-2], "--dry-run", "--teacher-url", judge.url).err.count(
            "too few"
        )
        == 1
    )

    result = extract(count=150)
    assert result.err.index("too few") < result.err.index("Teacher:")
    assert next_command(result) == ["select", "--out", "run", "--set", "select.strict=false"]
    assert "too few" not in autorule("data", "inspect", write_pairs(400), *COLUMNS).out
