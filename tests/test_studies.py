"""Every arm of every study, for a step on tiny models."""

import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import REPOSITORY, read_json, read_rows, sets, write_rows
from matplotlib.image import imread
from servers import chat_judge, reasoning_teacher

STUDIES = REPOSITORY / "experiments/studies"
PLAN = yaml.safe_load((STUDIES / "arms.yaml").read_text())


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(STUDIES)
    return lambda name: import_module(name).main


@pytest.mark.slow
def test_every_study_trains_its_arms_and_writes_a_table_and_a_plot(script, tiny_config, serve):
    flags = ["--config", tiny_config, "--seeds=1", "--out=out"]
    flags += sets(
        teacher__url=serve(reasoning_teacher).url,
        judge={"model": "scripted", "url": serve(chat_judge).url},
        eval__prompts=3, grpo__trainer__max_steps=1, grpo__max_prompt_tokens=23,
    )  # fmt: skip
    for job in ("shared", "floor-0"):
        script("run")(["floor", *flags, "--only", job])
    assert [path.name for path in Path("out/floor").iterdir()] == ["floor-0"]

    for study, plan in PLAN["studies"].items():
        if "scale" in plan:
            continue
        script("run")([study, *flags])
        table = Path(f"out/{study}/table.md").read_text()
        assert all(f"| {arm}" in table for arm in ["SFT", *plan["arms"]])
        assert Path(f"out/{study}/plot.png").read_bytes().startswith(b"\x89PNG")

        header, _, *rows = ([c.strip() for c in line.split("|")] for line in table.splitlines())
        assert {row[1].partition(",")[0] for row in rows} == {"SFT", *plan["arms"]}
        policies = read_json(f"out/{study}/eval/metrics.json")["policies"].values()
        shown = [row[header.index("Characters")].split()[0] for row in rows]
        assert shown == [f"{each['characters']['value']:.0f}" for each in policies]
        pixels = imread(f"out/{study}/plot.png")[..., :3]
        assert (pixels.std(axis=2) > 0.1).any()  # Axes and labels are grey; only data has colour.
    assert {arm for plan in PLAN["studies"].values() for arm in plan["arms"]} == PLAN["arms"].keys()
    assert Path("out/hacking/table.md").read_text().count("| autorule, step") > 1
    assert not list(Path("out").glob("*/*-0/sft"))
    assert "reward/model" not in read_rows("out/floor/rules_alone-0/grpo/metrics.jsonl")[0]
    assert "The reply is nice." in Path("out/ablations/explanations-0/grpo/rules.yaml").read_text()
    concise = [
        read_json(f"out/ablations/{arm}-0/grpo/stage.json")["settings"]["judge"]
        for arm in ("autorule", "no_conciseness")
    ]
    assert [each.get("concise") for each in concise] == [True, None]


def test_the_tutoring_study_is_measured_by_a_judge_of_its_own(
    script, tiny_config, entailment_model
):
    shutil.copytree(entailment_model, "tutoring/study/judge")
    Path("tutoring/rated.yaml").write_text("rules: [{id: own, text: The reply helps.}]")
    flags = sets(data__source="helpdesk", grpo__trainer__max_steps=1, sft__chat_template=None)
    flags += ["--config", tiny_config, "--seeds=1", "--samples=2", "--out=out"]
    script("run")(["tutoring", *flags])

    folders = ["out/tutoring/eval", "out/tutoring/sample-1/eval"]
    first, second = (read_rows(f"{folder}/outputs.jsonl") for folder in folders)
    assert {rule for row in first + second for rule in row["probabilities"]} == {"own"}
    assert {row["item"] for row in first} == {row["item"] for row in second}
    assert {row["response"] for row in first} != {row["response"] for row in second}

    samples = [read_json(f"{folder}/metrics.json")["policies"].values() for folder in folders]
    assert all(each["pass_rates"][0]["rate"] == each["rule_mean"] for each in samples[0])
    means = np.mean([[100 * each["rule_mean"]["value"] for each in s] for s in samples], axis=0)
    _, _, *lines = Path("out/tutoring/table.md").read_text().splitlines()
    shown = [[cell.split()[0] for cell in line.split("|")[2:4]] for line in lines]
    assert shown == [[f"{mean:.0f}", f"{mean - means[0]:z.0f}"] for mean in means]
    assert (imread("out/tutoring/against-reward.png")[..., :3].std(axis=2) > 0.1).any()


def test_the_tutoring_judge_is_tried_on_replies_of_known_worth(
    autorule, entailment_model, monkeypatch, capsys
):
    monkeypatch.syspath_prepend(REPOSITORY / "experiments/tutoring")
    controls = import_module("controls")
    shutil.copytree(entailment_model, "study/judge")
    Path("rated.yaml").write_text("rules: [{id: own, text: The reply helps.}]")
    rated = [("A", "Try again.", 1), ("A", "No.", 0), ("A", "Well.", None), ("B", "Why so?", 1)]
    rows = [{"prompt": p, "response": r, "labels": {"tone": 1, "own": own}} for p, r, own in rated]
    file = write_rows("study/judge-test.jsonl", rows)

    _, best, swapped, stock = controls.controls(rows).values()
    assert best == [("A", "Try again."), ("B", "Why so?")]
    assert swapped == [("B", "Try again."), ("A", "Why so?")]
    assert stock == [("A", controls.STOCK), ("B", controls.STOCK)]

    flags = ["--rules=rated.yaml", "--judge=study/judge", *sets(reward__probabilities=True)]
    *first, second = (100 * row["score"] for row in autorule("score", "--input", file, *flags).rows)
    controls.main(["."])
    mean = (np.mean(first) + second) / 2
    assert f"| Every real reply | 4 (2) | {mean:.0f} (" in capsys.readouterr().out


def test_the_length_penalty_is_the_papers(train):
    settings = sets(sft__enabled=False, rm__enabled=False, reward={"alpha": 0, "beta": 0})
    train(*settings, *sets(grpo__length_penalty=2))
    step = read_rows("run/grpo/metrics.jsonl")[0]
    assert step["reward"] == pytest.approx(-(0.5 * step["completions/mean_length"] / 2 - 0.5))


def test_rule_sets_are_compared_by_what_is_unique_to_each(script, tiny_config, serve):
    replies = {"polite": "I thank you.", "humble": "Sorry, and I thank you."}
    files = [
        write_rows(
            f"{name}.jsonl",
            [{"prompt": f"Q{n}", "chosen": text, "rejected": "No."} for n in range(20)],
        )
        for name, text in replies.items()
    ]
    teacher = sets(teacher__url=serve(reasoning_teacher).url)
    script("compare_rules")(["--config", tiny_config, *teacher, "--out=out", "--datasets", *files])
    table = Path("out/table.md").read_text()
    assert "| humble.jsonl | The reply apologises" in table
    assert "| humble.jsonl and polite.jsonl | The reply thanks" in table
