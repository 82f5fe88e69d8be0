"""The command line. Results go to stdout; progress and logs go to stderr.

Commands import what they need when they run, so that `--help` never waits for torch.
"""

import gc
import logging
import os
import sys
from collections.abc import Sequence
from contextvars import copy_context
from importlib import metadata
from typing import Annotated, Any

import typer
from tqdm import tqdm

from autorule.cli import arithmetic, data, judge, options, rules, serve, stages
from autorule.core.errors import AutoRuleError
from autorule.core.logs import logger, printable
from autorule.core.models import hide_brief_progress_bars

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_JOBS: dict[str, list[Any]] = {
    "All at once": [stages.explain, stages.run, stages.init],
    "Understand pairs, and find rules": [
        data.app,
        stages.extract,
        stages.select,
        stages.audit,
        stages.probe,
        rules.app,
    ],
    "Judge replies": [data.score, data.rank, judge.app, data.compare_layouts],
    "Train": [stages.train, serve.app, stages.prefetch, arithmetic.app],
    "Evaluate": [stages.evaluate, stages.winrate, stages.report, stages.pack],
}
for job, commands in _JOBS.items():
    for each in commands:
        if isinstance(each, typer.Typer):
            app.add_typer(each, rich_help_panel=job)
        else:
            app.command("eval" if each is stages.evaluate else None, rich_help_panel=job)(each)
_SPEND = (
    stages.explain, stages.run, stages.extract, stages.train, stages.select, stages.audit,
    stages.probe, stages.evaluate, data.review, data.score, data.rank, data.compare_layouts,
    judge.check, judge.calibrate, judge.distill,
)  # fmt: skip
_READ_NO_TEXT = (stages.init, stages.report, stages.pack, serve.wait, arithmetic.solve)
for group in (app, arithmetic.app, data.app, judge.app, rules.app, serve.app):
    for entry in group.registered_commands:
        if entry.callback and entry.callback not in _READ_NO_TEXT:
            if entry.callback in _SPEND:
                entry.callback = options.with_budget(entry.callback)
            entry.callback = options.with_encoding(entry.callback)

_OBJECTS_BETWEEN_COLLECTIONS = (
    50_000  # Python's 700 would walk a large file's rows again and again.
)
_LIBRARY_DEFAULTS = {
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages, for fewer page faults on a CPU.
}


def _print_version(asked: bool) -> None:
    if asked:
        print(metadata.version("autorule"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Turn preference pairs into readable rules, and train a policy on them."""


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)  # Above any progress bar.


def show_logs() -> None:
    logger.handlers, logger.propagate = [_Stderr()], False
    logger.setLevel(logging.INFO)


def main(arguments: Sequence[str] | None = None) -> None:
    show_logs()
    hide_brief_progress_bars()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for name, value in _LIBRARY_DEFAULTS.items():
        os.environ.setdefault(name, value)
    try:
        copy_context().run(app, arguments, prog_name="autorule")  # Flags' effects end with it.
    except AutoRuleError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr, flush=True)
        sys.exit(error.exit_code)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        print(
            f"Error: {error.strerror or error}{place}. Fix that, and run the command again.",
            file=sys.stderr,
        )
        sys.exit(1)
