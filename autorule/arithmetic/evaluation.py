"""Accuracy against the number of digits, for the solver and its baselines."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from autorule.arithmetic import baselines
from autorule.arithmetic.baselines import Answerer, Problem
from autorule.arithmetic.gate import OpenGate, Refusal, VeriGate
from autorule.arithmetic.parsing import parse
from autorule.arithmetic.solver import Solver
from autorule.arithmetic.training import Trained
from autorule.core import stats
from autorule.core.files import write_json
from autorule.core.logs import logger, progress
from autorule.core.models import Pretrained

FORMAT = 1
LENGTHS = (1, 2, 3, 4, 5, 7, 10, 20, baselines.LONGEST_DIGITS)

Accuracies = dict[str, dict[int, stats.Estimate]]


def evaluate(trained: Trained, reference: Pretrained | None, count: int, out: Path) -> Accuracies:
    """Every arm answers the same problems. Writes `accuracy.json` and `accuracy.png`."""
    settings, seconds, ask = trained.settings, trained.seconds, trained.model.ask
    arms: dict[str, Callable[[], Answerer]] = {
        "Rules": lambda: _from_solver(Solver(VeriGate(ask))),
        "Rules, no gate": lambda: _from_solver(Solver(OpenGate(ask))),
        "Examples": lambda: baselines.from_worked_examples(settings, seconds, False),
        "Examples, place values": lambda: baselines.from_worked_examples(settings, seconds, True),
    }
    if reference:
        reference.chat_tokenizer("reference")  # A wrong name should fail now, not minutes in.
        arms[Path(reference.name).name] = lambda: baselines.from_chat_model(reference)
    out.mkdir(parents=True, exist_ok=True)
    logger.info(f"Each of the two baselines trains for {seconds:.0f} seconds, as the rules did.")

    rng = random.Random("problems")
    problems = {n: [Problem.draw(rng, n, n) for _ in range(count)] for n in LENGTHS}
    found: Accuracies = {}
    for name, prepare in arms.items():
        answerer = prepare()
        found[name] = {n: _accuracy(answerer, problems[n]) for n in progress(LENGTHS, name)}
        write_json(out / "accuracy.json", {"format": FORMAT, "seconds": seconds, "arms": found})
    _plot(found, count).savefig(out / "accuracy.png", dpi=110)
    return found


def _from_solver(solver: Solver) -> Answerer:
    def answer(problem: Problem) -> str:
        try:
            return solver.solve(parse(str(problem)))
        except Refusal:
            return ""

    return lambda problems: list(map(answer, problems))


def _accuracy(answerer: Answerer, problems: Sequence[Problem]) -> stats.Estimate:
    answers = zip(answerer(problems), problems, strict=True)
    return stats.share([given == problem.answer for given, problem in answers])


def _plot(found: Accuracies, count: int) -> Figure:
    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, points), style in zip(found.items(), ("o-", "x--", "s-", "^-", "d-"), strict=False):
        value, low, high = zip(*((p.value, p.low, p.high) for p in points.values()), strict=True)
        (line,) = axes.plot(LENGTHS, value, style, label=name.replace("$", r"\$"))
        axes.fill_between(LENGTHS, low, high, color=line.get_color(), alpha=0.1, linewidth=0)
    axes.axvline(baselines.TAUGHT_DIGITS, color="grey", linestyle=":", label="Longest example")
    axes.set_xscale("log")
    axes.set_xticks(LENGTHS, map(str, LENGTHS))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.set(xlabel="Digits in each number", ylabel="Exactly right")
    axes.set_title(f"Sums and differences: {count} a length, with 95% intervals", fontsize=10)
    figure.legend(loc="outside right center", frameon=False)
    return figure
