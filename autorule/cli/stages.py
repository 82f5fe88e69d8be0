"""The commands that run stages, and `init`."""

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from autorule.cli import display, findings, next_step, options, spending
from autorule.core import hardware, resources
from autorule.core.errors import UsageError
from autorule.core.launcher import Launcher
from autorule.core.logs import is_main_process, logger
from autorule.core.run import Run
from autorule.pipeline.stages import TRAINING
from autorule.rules import ruleset

TrainingStage = StrEnum("TrainingStage", TRAINING)  # type: ignore[misc]
AcceptChanges = Annotated[
    bool,
    typer.Option("--accept-changes", help="Resume GRPO though its rules, judge or reward changed."),
]

ForGpu = Annotated[
    bool, typer.Option("--for-gpu", help="Choose models as a GPU node would, though this has none.")
]


def run(
    config: Annotated[
        str | None, options.flag("FILE", "A YAML config. Default for a new run: quickstart.yaml.")
    ] = None,
    dataset: options.Dataset = None,
    accept_changes: AcceptChanges = False,
    dry_run: spending.DryRun = False,
    columns: options.Columns = None,
    skip_bad_rows: options.SkipBadRows = None,
    out: options.Out = None,
    assignments: options.Assignments = None,
) -> None:
    """Run every stage, from pairs to a trained policy. Finished stages are skipped."""
    hardware.keep_to_one_gpu()
    settings = options.settings(
        config, assignments, stage="extract", recipe="quickstart.yaml", dataset=dataset, out=out,
        columns=columns, skip_bad_rows=skip_bad_rows,
    )  # fmt: skip

    from autorule.pipeline import jobs
    from autorule.report import write_report

    if dry_run:
        spending.print_forecast(jobs.foresee_all(settings))
        return
    finished = jobs.run_all(settings, _show_stage, accept_changes)
    if is_main_process():
        write_report([finished])
        findings.print_run(finished)
        next_step.after_report(finished)


def _show_stage(name: str, run: Run) -> None:
    if name == "extract":
        display.print_rules(run.extracted_rules)
    elif name == "select":  # The audit is about to give the test figures.
        findings.print_selection(run, run.selected_rules, with_test=False)
    elif name == "audit":
        findings.print_audit(run)
    sys.stdout.flush()


def init(directory: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Copy the configs and prompts for editing. Commands run in DIR then use the copies."""
    written, kept = resources.copy_editable(directory)
    for path in written:
        print(path)
    if kept:
        logger.info(f"Left {len(kept)} files as they were.")
    logger.info(f"Edit them, then run autorule from {directory}.")


def extract(
    dataset: options.Dataset = None,
    pairs: options.Pairs = None,
    teacher: options.Teacher = None,
    teacher_url: options.TeacherUrl = None,
    dry_run: spending.DryRun = False,
    columns: options.Columns = None,
    skip_bad_rows: options.SkipBadRows = None,
    out: options.Out = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Extract rules from pairs, into DIR/extract or as the next version under ./rules."""
    settings = options.settings(
        config, assignments, stage="extract", dataset=dataset, pairs=pairs, teacher=teacher,
        teacher_url=teacher_url, out=out, columns=columns, skip_bad_rows=skip_bad_rows,
    )  # fmt: skip

    from autorule.pipeline import api, jobs

    splits = jobs.load_data(settings)
    power = jobs.announce_power(splits, settings)
    run = jobs.run_for("extract", settings, splits, settings.out)
    if dry_run:
        spending.print_forecast(jobs.foresee("extract", settings, splits, run))
        return
    found = api.extract_rules(splits, config=settings, out=run.path)
    rule_file = run.extracted_rules if settings.out else ruleset.publish(found)
    display.print_rules(rule_file)
    if settings.out:
        next_step.after("extract", run, too_few_to_select=power.may_keep_nothing)
    else:
        flags = [*next_step.same_data(settings), *next_step.lenient(power.may_keep_nothing)]
        next_step.name("select", "--rules", rule_file, *flags)


def train(
    config: Annotated[
        str | None, options.flag("FILE", "A YAML config. Default for a new run: grpo.yaml.")
    ] = None,
    stage: Annotated[TrainingStage | None, typer.Option(help="Run this stage alone.")] = None,
    stop_after: Annotated[TrainingStage | None, typer.Option(help="Run no later stage.")] = None,
    dataset: options.Dataset = None,
    rules: options.Rules = None,
    policy: options.Policy = None,
    reward_model: options.RewardModel = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Check everything and print the plan. Loads no weights."),
    ] = False,
    launcher: Annotated[
        str | None, options.flag("FILE", "With --dry-run: the config for accelerate launch.")
    ] = None,
    processes: Annotated[
        int | None, typer.Option(min=1, help="With --dry-run: plan for this many GPUs.")
    ] = None,
    main_process_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="With --dry-run: as for accelerate launch.")
    ] = None,
    gpu_memory: options.GpuMemory = None,
    accept_changes: AcceptChanges = False,
    columns: options.Columns = None,
    skip_bad_rows: options.SkipBadRows = None,
    out: options.Out = None,
    assignments: options.Assignments = None,
) -> None:
    """Train: SFT, a reward model, then GRPO. Prints the folder of the last model."""
    if (launcher or processes or main_process_port or gpu_memory) and not dry_run:
        raise UsageError(
            "--launcher, --processes, --main-process-port and --gpu-memory are for --dry-run. "
            "To train on several GPUs, use accelerate launch."
        )
    hardware.keep_to_one_gpu()
    settings = options.settings(
        config, assignments, recipe="grpo.yaml", dataset=dataset, rules=rules, policy=policy,
        reward_model=reward_model, judge=judge, judge_url=judge_url, out=out,
        for_gpu=bool(gpu_memory), columns=columns, skip_bad_rows=skip_bad_rows,
    )  # fmt: skip

    from autorule.pipeline import jobs

    if dry_run:
        from autorule.pipeline.dry_run import forecast

        planned = Launcher.read(launcher) if launcher else Launcher.current()
        planned = replace(
            planned,
            processes=processes or planned.processes,
            port=main_process_port or planned.port,
        )
        found = forecast(settings, stage and stage.value, planned, gpu_memory)
        if is_main_process():
            display.print_training(found)
            if found.calls:
                print()
                spending.print_steps(found.calls)
        if found.problems:
            raise UsageError("\n".join(found.problems))
        return
    result = jobs.train(settings, stage and stage.value, stop_after, accept_changes)
    if is_main_process():
        print(result)
    trained = Run(str(settings.out))
    next_step.after("grpo" if trained.stage("grpo").finished else "audit", trained)


def prefetch(
    config: options.ConfigFile = "grpo.yaml",
    dataset: options.Dataset = None,
    for_gpu: ForGpu = False,
    with_teacher: Annotated[
        bool, typer.Option("--with-teacher", help="Also the teacher, which can be very large.")
    ] = False,
    assignments: options.Assignments = None,
) -> None:
    """Download a config's models and data, for nodes with no network."""
    from autorule.pipeline.prefetch import prefetch as download

    settings = options.settings(config, assignments, for_gpu=for_gpu, dataset=dataset)
    for identity in download(settings, for_gpu=for_gpu, with_teacher=with_teacher):
        print(identity)
    logger.info("Give the nodes this HF_HOME, and set HF_HUB_OFFLINE=1 there.")
