"""The command line. Results go to stdout; progress and logs go to stderr.

Commands import what they need when they run, so that `--help` never waits for torch.
"""

import logging
import os
import sys
from collections.abc import Sequence
from contextvars import copy_context
from importlib import metadata
from typing import Annotated

import typer
from tqdm import tqdm

from autorule.cli import (
    arithmetic,
    audit,
    data,
    evaluate,
    judge,
    options,
    rules,
    score,
    serve,
    stages,
)
from autorule.core.errors import AutoRuleError
from autorule.core.logs import logger, printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    stages.run,
    stages.init,
    stages.extract,
    audit.audit,
    audit.select,
    stages.train,
    stages.prefetch,
    score.score,
    score.compare_layouts,
):
    app.command()(command)
app.command("eval")(evaluate.evaluate)
app.command()(evaluate.winrate)
app.command()(evaluate.report)
app.add_typer(arithmetic.app, name="arithmetic")
app.add_typer(data.app, name="data")
app.add_typer(judge.app, name="judge")
app.add_typer(rules.app, name="rules")
app.add_typer(serve.app, name="serve")
_READ_NO_TEXT = (stages.init, evaluate.report, serve.wait, arithmetic.solve)
for group in (app, arithmetic.app, data.app, judge.app, rules.app, serve.app):
    for entry in group.registered_commands:
        if entry.callback and entry.callback not in _READ_NO_TEXT:
            entry.callback = options.with_encoding(entry.callback)

_LIBRARY_DEFAULTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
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
    for name, value in _LIBRARY_DEFAULTS.items():
        os.environ.setdefault(name, value)
    try:
        copy_context().run(app, arguments, prog_name="autorule")  # `--encoding` ends with it.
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
