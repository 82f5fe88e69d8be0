"""Each command ends by naming the next one."""

import json
import shlex
from typing import Any

from autorule.cli import options
from autorule.core.config import Config
from autorule.core.files import read_json
from autorule.core.logs import logger
from autorule.core.run import Run
from autorule.pipeline.stages import next_after


def name(*arguments: Any) -> None:
    _say(shlex.join(["autorule", *map(str, arguments)]))


def _say(advice: str) -> None:
    options.print_bill()  # It flushes stdout, so that this comes last in a log of both streams.
    logger.info(f"\nNext: {advice}")


def after(stage: str, run: Run, *, too_few_to_select: bool = False) -> None:
    if run.stage(stage).unanswered:
        _say(f"the same command again, since {stage} is incomplete.")
    elif later := next_after(stage, run):
        name(later.command, "--out", run.path, *lenient(too_few_to_select))
    else:
        name("report", run.path)


def after_audit(run: Run, config: Config) -> None:
    """Rules that may be at chance are nothing to train on."""
    folder = run.stage("audit")
    accuracy = read_json(folder.metrics)["accuracies"]["rules"]
    if folder.unanswered or (accuracy and accuracy["low"] > 0.5):
        after("audit", run)
    else:
        source, *flags = same_data(config)[1:]
        name("explain", source, *flags)


def same_data(config: Config) -> list[str]:
    """Flags that give another command these pairs and this split, where no run keeps them."""
    settings = {f"data.{key}": value for key, value in config.data.changed("source").items()}
    settings |= {"seed": config.seed} if config.seed else {}
    flags = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    return ["--dataset", str(config.data.source), *flags]


def lenient(too_few_to_select: bool) -> list[str]:
    return ["--set", "select.strict=false"] if too_few_to_select else []


def after_report(run: Run) -> None:
    """The command that the page names, or else one that puts the rules to use."""
    from autorule.report.verdict import verdict_on
    from autorule.report.view import RunView

    if command := verdict_on(RunView(run, with_text=False)).command:
        _say(command)
    elif run.latest_rules() or run.pinned_rules.exists():
        name("score", "--config", run.config, "--input", "replies.jsonl")
