"""The commands that run stages, and `init`, `prefetch`, `winrate` and `report`."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import autorule
from autorule.cli import display, next_step, options
from autorule.core import hardware, resources
from autorule.core.config import Config
from autorule.core.errors import UsageError
from autorule.core.logs import is_main_process, logger
from autorule.core.run import Run
from autorule.pipeline.stages import TRAINING
from autorule.rules import named_rules, ruleset

TrainingStage = StrEnum("TrainingStage", TRAINING)  # type: ignore[misc]
AcceptChanges = Annotated[
    bool,
    typer.Option("--accept-changes", help="Resume GRPO though its rules, judge or reward changed."),
]

ForGpu = Annotated[
    bool, typer.Option("--for-gpu", help="Choose models as a GPU node would, though this has none.")
]

_POLICY = "A model, folder or adapter; URL or MODEL@URL; or a file of replies."
Difficulty = Annotated[
    str | None, options.flag("CSV", "AlpacaEval's instruction difficulties, for length control.")
]


def run(
    config: Annotated[
        str | None, options.flag("FILE", "A YAML config. Default for a new run: quickstart.yaml.")
    ] = None,
    dataset: options.Dataset = None,
    accept_changes: AcceptChanges = False,
    columns: options.Columns = None,
    skip_bad_rows: options.SkipBadRows = None,
    out: options.Out = None,
    assignments: options.Assignments = None,
) -> None:
    """Run every stage, from pairs to a trained policy. Finished stages are skipped."""
    hardware.keep_to_one_gpu()
    settings = options.settings(
        config, assignments, stage="extract", default="quickstart.yaml", dataset=dataset, out=out,
        columns=columns, skip_bad_rows=skip_bad_rows,
    )  # fmt: skip

    trained = autorule.run_pipeline(
        accept_changes=accept_changes, after_stage=_show_stage, config=settings
    )
    if is_main_process():
        display.print_run(Run(trained.run))
        next_step.after_report(Run(trained.run))


def _show_stage(name: str, folder: Path) -> None:
    run = Run(folder)
    if name == "extract":
        display.print_rules(run.extracted_rules)
    elif name == "select":  # The audit is about to give the test figures.
        display.print_selection(run, run.selected_rules, with_test=False)
    elif name == "audit":
        display.print_audit(run)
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

    from autorule.pipeline import jobs

    splits = jobs.load_data(settings)
    power = jobs.announce_power(splits, settings)
    run = jobs.run_for("extract", settings, splits, settings.out)
    found = autorule.extract_rules(splits, config=settings, out=run.path)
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
        config, assignments, default="grpo.yaml", dataset=dataset, rules=rules, policy=policy,
        reward_model=reward_model, judge=judge, judge_url=judge_url, out=out,
        for_gpu=bool(gpu_memory), columns=columns, skip_bad_rows=skip_bad_rows,
    )  # fmt: skip

    name = stage and stage.value
    if dry_run:
        found = autorule.plan_training(
            stage=name, launcher=launcher, processes=processes, port=main_process_port,
            gpu_memory=gpu_memory, accept_changes=accept_changes, config=settings,
        )  # fmt: skip
        if is_main_process():
            display.print_training(found)
            if found.calls:
                print()
                options.print_steps(found.calls)
        if found.problems:
            raise UsageError("\n".join(found.problems))
        return
    result = autorule.train_policy(
        stage=name, stop_after=stop_after, accept_changes=accept_changes, config=settings
    )
    if is_main_process():
        print(result.model)
    trained = Run(result.run)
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


def audit(
    rules: options.Rules = None,
    dataset: options.Dataset = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    reward_model: options.RewardModel = None,
    examples: Annotated[
        bool, typer.Option("--examples", help="Also print pairs for and against each rule.")
    ] = False,
    against: Annotated[
        Path | None, options.flag("DIR", "An earlier audit's run. Shows what has changed since.")
    ] = None,
    columns: options.Columns = None,
    skip_bad_rows: options.SkipBadRows = None,
    out: options.Out = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Measure rules on held-out pairs, and try to game them."""
    settings, splits, run = _prepare(
        "audit", out, config, assignments,
        rules=rules, dataset=dataset, judge=judge, judge_url=judge_url, reward_model=reward_model,
        columns=columns, skip_bad_rows=skip_bad_rows,
    )  # fmt: skip

    from autorule.audit.revisions import find_audit

    if against:  # Before anything is paid for.
        find_audit(against)
    autorule.audit_rules(None, splits, config=settings, out=run.path)
    display.print_audit(run, examples=examples)
    try:
        if comparison := autorule.compare_audits(run.path, against):
            display.print_comparison(comparison)
    except UsageError as error:
        if against:
            raise
        logger.warning(str(error))
    next_step.after("audit", run)


def select(
    rules: options.Rules = None,
    dataset: options.Dataset = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    reward_model: options.RewardModel = None,
    keep: Annotated[
        str | None,
        options.flag("FILE", "Your own rules. They join the others, and are never dropped."),
    ] = None,
    max_rules: Annotated[int | None, options.flag("N", "Keep the best N rules at most.")] = None,
    weights: Annotated[
        bool | None, typer.Option("--weights", help="Fit a non-negative weight for each rule.")
    ] = None,
    refine: Annotated[
        int | None, options.flag("N", "Rounds of seeking new rules in the pairs that these miss.")
    ] = None,
    pairs: options.Pairs = None,
    teacher: options.Teacher = None,
    teacher_url: options.TeacherUrl = None,
    columns: options.Columns = None,
    skip_bad_rows: options.SkipBadRows = None,
    out: options.Out = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Keep the rules that predict the labels, in DIR/select or as the next version in ./rules."""
    settings, splits, run = _prepare(
        "select", out, config, assignments,
        rules=rules, dataset=dataset, judge=judge, judge_url=judge_url, reward_model=reward_model,
        keep=keep, max_rules=max_rules, weights=weights, refine=refine, pairs=pairs,
        teacher=teacher, teacher_url=teacher_url, columns=columns, skip_bad_rows=skip_bad_rows,
    )  # fmt: skip

    child = autorule.select_rules(None, splits, config=settings, out=run.path)
    display.print_selection(run, run.selected_rules if out else ruleset.publish(child))
    next_step.after("select", run)


def _prepare(stage: str, out: str | None, *arguments: Any, **flags: Any) -> tuple[Config, Any, Run]:
    """The settings, the splits and the run."""
    from autorule.pipeline import jobs

    config = options.settings(*arguments, stage=stage, out=out, **flags)
    named_rules(config)
    config = config.with_values({"rules": ruleset.find(str(config.rules))})
    splits = jobs.load_data(config)
    return config, splits, jobs.run_for(stage, config, splits, out)


def evaluate(
    policies: Annotated[
        list[str] | None, options.flag("P", f"{_POLICY} Repeatable.", "--policy")
    ] = None,
    baseline: Annotated[
        str | None, options.flag("B", "The same, or `chosen` for the pairs' chosen replies.")
    ] = None,
    prompts: Annotated[
        str | None,
        options.flag("SOURCE", "Prompts, pairs (their test split), alpaca-eval or mt-bench."),
    ] = None,
    evaluator: Annotated[
        str | None, options.flag("MODEL", "A chat model or a reward model.")
    ] = None,
    evaluator_url: options.JudgeUrl = None,
    difficulty: Difficulty = None,
    rules: options.Rules = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    dataset: options.Dataset = None,
    out: options.Out = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Compare policies with a baseline on held-out prompts."""
    settings = options.settings(
        config, assignments, out=out, policies=policies, baseline=baseline,
        prompts=prompts, evaluator=evaluator, evaluator_url=evaluator_url, difficulty=difficulty,
        rules=rules, judge=judge, judge_url=judge_url, dataset=dataset,
    )  # fmt: skip

    from autorule.api.stages import splits_for
    from autorule.pipeline import jobs

    splits = splits_for("eval", settings)
    # A run's own policies stay in it.
    run = jobs.run_for(
        "eval", settings, splits, out or (None if settings.eval.policies else settings.out)
    )
    autorule.evaluate_policy((), splits, config=settings, out=run.path)
    display.print_evaluation(run)
    next_step.after("eval", run)


def winrate(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Annotations, or eval/judgments.jsonl.")
    ],
    difficulty: Difficulty = None,
    policy: Annotated[
        str | None, options.flag("NAME", "Which one, if the file has several.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Compute plain and length-controlled win rates from saved annotations."""
    result = autorule.win_rate(file, policy=policy, difficulty=difficulty)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        display.print_win_rates({result["policy"]: result})


def report(
    directories: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="One run or several.")
    ],
    text: Annotated[
        bool, typer.Option(help="Without it, no pair, chain or reply is included.")
    ] = True,
    output: Annotated[
        Path | None, options.flag("FILE", "Default: the first DIR's report.html.")
    ] = None,
) -> None:
    """Write one self-contained HTML page."""
    print(autorule.write_report(*directories, output=output, with_text=text))
    next_step.after_report(Run(directories[0]))
