"""Every arm of every study, for a step on tiny models."""

from importlib import import_module
from pathlib import Path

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
