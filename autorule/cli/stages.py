"""The commands that run stages, and `init`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from autorule import hardware, resources
from autorule.cli import display, options
from autorule.console import is_main_process, say


class TrainingStage(StrEnum):
    sft = "sft"
    rm = "rm"
    grpo = "grpo"


def run(
    config: options.ConfigFile = "quickstart.yaml",
    dataset: options.Dataset = None,
    out: options.Out = None,
    assignments: options.Assignments = None,
) -> None:
    """Run every stage, from pairs to a trained policy. Finished stages are skipped."""
    hardware.keep_to_one_gpu()
    settings = options.settings(config, assignments, dataset=dataset, out=out)

    from autorule import pipeline

    finished = pipeline.run_all(options.with_default_out(settings, config), display.print_rules)
    if is_main_process():
        display.print_outcome(finished)


def init(directory: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Copy the configs and prompts for editing. Commands run in DIR then use the copies."""
    written, kept = resources.copy_editable(directory)
    for path in written:
        print(path)
    if kept:
        say(f"Left {len(kept)} files as they were.")
    say(f"Edit them, then run autorule from {directory}.")


def extract(
    dataset: options.Dataset = None,
    pairs: options.Pairs = None,
    teacher: options.Teacher = None,
    teacher_url: options.TeacherUrl = None,
    out: options.Out = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Extract rules from pairs, into DIR/extract or as the next version under ./rules."""
    settings = options.settings(
        config, assignments, dataset=dataset, pairs=pairs, teacher=teacher,
        teacher_url=teacher_url, out=out,
    )  # fmt: skip

    from autorule import pipeline

    display.print_rules(pipeline.extract(settings))


def train(
    config: options.ConfigFile = "grpo.yaml",
    stage: Annotated[TrainingStage | None, typer.Option(help="Run this stage alone.")] = None,
    dataset: options.Dataset = None,
    rules: options.Rules = None,
    policy: options.Policy = None,
    reward_model: options.RewardModel = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    out: options.Out = None,
    assignments: options.Assignments = None,
) -> None:
    """Train: SFT, a reward model, then GRPO. Prints the folder of the last model."""
    hardware.keep_to_one_gpu()
    settings = options.settings(
        config, assignments, dataset=dataset, rules=rules, policy=policy,
        reward_model=reward_model, judge=judge, judge_url=judge_url, out=out,
    )  # fmt: skip

    from autorule import pipeline

    result = pipeline.train(options.with_default_out(settings, config), stage and stage.value)
    if is_main_process():
        print(result)
