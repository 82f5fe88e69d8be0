"""`autorule arithmetic`."""

import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from autorule.arithmetic.gate import Refusal, VeriGate, Window
from autorule.arithmetic.settings import Settings
from autorule.arithmetic.solver import Solver, parse
from autorule.cli import options
from autorule.cli.display import print_table
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.logs import logger
from autorule.core.schema import parse_assignments

app = typer.Typer(
    name="arithmetic",
    no_args_is_help=True,
    help="A small model that learns the rules of arithmetic.",
)

Model = Annotated[Path | None, options.flag("DIR", "From `train --out`. The default is cached.")]


@app.command()
def train(
    out: Annotated[Path | None, options.flag("DIR", "Where to keep it, if not the cache.")] = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Train a model from scratch on the rules, and print its folder."""
    settings = Settings.load(config, parse_assignments(assignments or []))
    if settings.changed("device") and not out:
        raise UsageError("The cache is for the default model. Give --out DIR for this one.")

    from autorule.arithmetic import training

    folder = out or training.default_folder()
    training.train(settings, folder)
    print(folder)


# Unknown options pass, so that an expression can start with a minus.
@app.command(context_settings={"ignore_unknown_options": True})
def solve(
    expression: Annotated[
        str, typer.Argument(help='As in "-1.5*(2+30)" or "(1,2,3) x (4,5,6)"; - for stdin.')
    ],
    trace: Annotated[bool, typer.Option("--trace", help="Show each rule, on stderr.")] = False,
    model: Model = None,
) -> None:
    """Work an expression out, with every digit written by the model."""

    @cache
    def solver() -> Solver:
        from autorule.arithmetic.training import open_trained

        return Solver(VeriGate(open_trained(model).model.ask), _show_pass if trace else None)

    if expression == "-":
        _solve_lines(solver())
    else:
        problem = parse(expression)  # Before the model, which may have to be trained.
        print(solver().solve(problem))


@app.command("eval")
def evaluate(
    model: Model = None,
    problems: Annotated[int, typer.Option(min=1, help="For each length.")] = 50,
    reference: Annotated[
        str, options.flag("MODEL", "A chat model to compare with, or none.")
    ] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    out: Annotated[Path, options.flag("DIR", "For the figures and plot.")] = Path(
        "runs/arithmetic"
    ),
) -> None:
    """Draw accuracy against the number of digits, beside models that learn from examples."""
    from autorule.arithmetic import evaluation
    from autorule.arithmetic.training import open_trained
    from autorule.core.models import Pretrained

    chat_model = None if reference == "none" else Pretrained(reference)
    found = evaluation.evaluate(open_trained(model), chat_model, problems, out)
    rows = [[str(n), *(str(arm[n]) for arm in found.values())] for n in evaluation.LENGTHS]
    print_table(["Digits", *found], rows)
    logger.info(f"The plot is {out / 'accuracy.png'}")


def _solve_lines(solver: Solver) -> None:
    """A line out for every line in, so that one refusal shifts no later answer."""
    failures: list[AutoRuleError] = []
    for number, line in enumerate(sys.stdin.buffer, 1):
        text = line.decode("utf-8-sig", errors="replace").strip()
        try:
            print(text and solver.solve(parse(text)), flush=True)
        except (Refusal, UsageError) as error:
            print("refused", flush=True)
            logger.info(f"Line {number}: {error}")
            failures.append(error)
    if failures:
        raise typer.Exit(min(error.exit_code for error in failures))


def _show_pass(windows: Sequence[Window], answers: Sequence[str]) -> None:
    steps = (f"{w.symbols} -> {answer}" for w, answer in zip(windows, answers, strict=True))
    logger.info(f"{windows[0].rule:<7}{' | '.join(steps)}")
