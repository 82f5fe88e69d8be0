"""The commands that run stages, and `init`, `prefetch`, `winrate` and `report`."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import autorule
from autorule.cli import display, findings, next_step, options
from autorule.core import resources
from autorule.core.config import Config
from autorule.core.errors import UsageError
from autorule.core.logs import is_main_process, logger
from autorule.core.run import Run
from autorule.pipeline.stages import TRAINING
from autorule.rules import named_rules, ruleset

TrainingStage = StrEnum("TrainingStage", TRAINING)  # type: ignore[misc]
AcceptChanges = Annotated[
    bool,
    typer.Option(
        "--accept-changes", help="Train though the reward has changed, or its rules are incomplete."
    ),
]

ForGpu = Annotated[
    bool, typer.Option("--for-gpu", help="Choose models as a GPU node would, though this has none.")
]


@options.with_settings(
    "dataset columns skip_bad_rows out", stage="extract", default="quickstart.yaml", on_one_gpu=True
)
def run(
    settings: Config,
    accept_changes: AcceptChanges = False,
) -> None:
    """Run every stage, from pairs to a trained policy. Finished stages are skipped."""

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


@options.with_settings(
    "dataset teacher teacher_url judge judge_url reward_model rules keep max_rules columns "
    "skip_bad_rows out",
    stage="select",
)
def explain(
    settings: Config,
    dataset: Annotated[str, typer.Argument(metavar="SOURCE", help=options.SOURCES)],
    as_json: options.AsJson = False,
) -> None:
    """Say what the raters reward: find the rules, weigh them, and test them on held-out pairs."""
    found = autorule.explain_pairs(config=settings)
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        findings.print_explanation(found)
    logger.info(f"The report is {Run(found.run).report}")
    if Run(found.run).latest_rules():
        next_step.after_report(Run(found.run))


def init(directory: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Copy the configs and prompts for editing. Commands run in DIR then use the copies."""
    written, kept = resources.copy_editable(directory)
    for path in written:
        print(path)
    if kept:
        logger.info(f"Left {len(kept)} files as they were.")
    logger.info(f"Edit them, then run autorule from {directory}.")


@options.with_settings(
    "pairs teacher teacher_url dataset columns skip_bad_rows out", stage="extract"
)
def extract(
    settings: Config,
) -> None:
    """Extract rules from pairs, into DIR/extract or as the next version under ./rules."""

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


@options.with_settings(
    "rules judge judge_url policy reward_model dataset columns skip_bad_rows out",
    default="grpo.yaml",
    on_one_gpu=True,
)
def train(
    settings: Config,
    stage: Annotated[TrainingStage | None, typer.Option(help="Run this stage alone.")] = None,
    stop_after: Annotated[TrainingStage | None, typer.Option(help="Run no later stage.")] = None,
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
) -> None:
    """Train: SFT, a reward model, then GRPO. Prints the folder of the last model."""
    if (launcher or processes or main_process_port or gpu_memory) and not dry_run:
        raise UsageError(
            "--launcher, --processes, --main-process-port and --gpu-memory are for --dry-run. "
            "To train on several GPUs, use accelerate launch."
        )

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


@options.with_settings(
    "rules judge judge_url reward_model dataset columns skip_bad_rows out", stage="audit"
)
def audit(
    settings: Config,
    examples: Annotated[
        bool, typer.Option("--examples", help="Also print pairs for and against each rule.")
    ] = False,
    against: Annotated[
        Path | None, options.flag("DIR", "An earlier audit's run. Shows what has changed since.")
    ] = None,
    out: options.Out = None,
) -> None:
    """Measure rules on held-out pairs, and try to game them."""

    from autorule.audit.revisions import find_audit

    splits, run = _prepare("audit", settings, out)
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
    next_step.after_audit(run, settings)


@options.with_settings(
    "rules judge judge_url reward_model keep max_rules weights refine pairs "
    "teacher teacher_url dataset columns skip_bad_rows out",
    stage="select",
)
def select(
    settings: Config,
    out: options.Out = None,
) -> None:
    """Keep the rules that predict the labels, in DIR/select or as the next version in ./rules."""

    splits, run = _prepare("select", settings, out)
    child = autorule.select_rules(None, splits, config=settings, out=run.path)
    display.print_selection(run, run.selected_rules if out else ruleset.publish(child))
    next_step.after("select", run)


@options.with_settings("rules judge judge_url reward_model dataset columns skip_bad_rows out")
def probe(
    settings: Config,
    policy: Annotated[
        str | None, options.flag("MODEL", "Also pick the best of n of its replies.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Search for bad replies that the whole reward prefers to the chosen ones."""
    found = autorule.probe_reward(policy=policy, config=settings)
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        findings.print_probe(found)


def _prepare(stage: str, config: Config, out: str | None) -> tuple[Any, Run]:
    """The splits and the run."""
    from autorule.pipeline import jobs

    if not (stage == "select" and config.select.discover):
        named_rules(config)
    splits = jobs.load_data(config, for_training=stage != "audit")
    return splits, jobs.run_for(stage, config, splits, out)


@options.with_settings(
    "policies baseline prompts evaluator evaluator_url difficulty rules judge judge_url dataset out"
)
def evaluate(
    settings: Config,
    out: options.Out = None,
) -> None:
    """Compare policies with a baseline on held-out prompts."""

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
    difficulty: options.Difficulty = None,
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


def pack(
    directory: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")],
    out: Annotated[Path, options.flag("DIR", "A new or empty folder.")],
) -> None:
    """Put a run's reward in one folder that works anywhere, without its pairs or checkpoints."""
    print(autorule.pack_reward(directory, out))
    next_step.name("score", "--config", Run(out).config, "--input", "replies.jsonl")
