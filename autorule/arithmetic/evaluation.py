"""Accuracy against the number of digits: for the solver, worked examples and a chat model."""

import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from autorule.arithmetic.gate import OpenGate, Refusal, VeriGate
from autorule.arithmetic.model import ByteModel, Record, new_network
from autorule.arithmetic.settings import Settings
from autorule.arithmetic.solver import Solver, parse
from autorule.arithmetic.training import Trained
from autorule.core import stats
from autorule.core.errors import AutoRuleError
from autorule.core.files import write_json
from autorule.core.hardware import detect
from autorule.core.logs import logger, progress
from autorule.core.models import Pretrained
from autorule.core.resources import Template
from autorule.llm import Sampling, load_model

FORMAT = 1
TAUGHT_DIGITS = 5
LONGEST_DIGITS = 40
LENGTHS = (1, 2, 3, 4, 5, 7, 10, 20, LONGEST_DIGITS)

Accuracies = dict[str, dict[int, stats.Estimate]]


@dataclass(frozen=True)
class Problem:
    left: int
    operator: str
    right: int

    @classmethod
    def draw(cls, rng: random.Random, left_digits: int, right_digits: int) -> "Problem":
        left, right = (rng.randrange(10**n // 10, 10**n) for n in (left_digits, right_digits))
        return cls(left, rng.choice("+-"), right)

    @property
    def answer(self) -> str:
        return str(self.left + self.right if self.operator == "+" else self.left - self.right)

    def __str__(self) -> str:
        return f"{self.left} {self.operator} {self.right}"


Answerer = Callable[[Sequence[Problem]], list[str]]


def evaluate(trained: Trained, reference: Pretrained | None, count: int, out: Path) -> Accuracies:
    """Every arm answers the same problems. Writes `accuracy.json` and `accuracy.png`."""
    settings, seconds, ask = trained.settings, trained.seconds, trained.model.ask
    arms: dict[str, Callable[[], Answerer]] = {
        "Rules": lambda: _from_solver(Solver(VeriGate(ask))),
        "Rules, no gate": lambda: _from_solver(Solver(OpenGate(ask))),
        "Examples": lambda: from_worked_examples(settings, seconds, False),
        "Examples, place values": lambda: from_worked_examples(settings, seconds, True),
    }
    if reference:
        reference.chat_tokenizer("reference")  # A wrong name should fail now, not minutes in.
        arms[Path(reference.name).name] = lambda: from_chat_model(reference)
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
    axes.axvline(TAUGHT_DIGITS, color="grey", linestyle=":", label="Longest example")
    axes.set_xscale("log")
    axes.set_xticks(LENGTHS, map(str, LENGTHS))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.set(xlabel="Digits in each number", ylabel="Exactly right")
    axes.set_title(f"Sums and differences: {count} a length, with 95% intervals", fontsize=10)
    figure.legend(loc="outside right center", frameon=False)
    return figure


class PlaceValueModel(ByteModel):
    """Each digit is told its place, as in McLeish et al.'s Abacus embeddings (arXiv 2405.17399)."""

    def __init__(self, network: Any, device: str, longest_answer: int) -> None:
        super().__init__(network, device, longest_answer)
        self.places = torch.nn.Embedding(2 * longest_answer, network.config.hidden_size)
        torch.nn.init.normal_(self.places.weight, std=network.config.initializer_range)
        self.to(network.device)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        is_digit = (tokens >= ord("0")) & (tokens <= ord("9"))
        counts = is_digit.cumsum(dim=1)
        places = counts - (counts * ~is_digit).cummax(dim=1).values
        if self.training:  # A random start trains places that no taught number reaches.
            places = places + is_digit * torch.randint(TAUGHT_DIGITS, (len(tokens), 1)).to(places)
        return super().embed(tokens) + self.places(places)


def from_worked_examples(settings: Settings, seconds: float, place_values: bool) -> Answerer:
    """Numbers are written units first, which is known to help such models."""
    kind = PlaceValueModel if place_values else ByteModel
    model = kind(new_network(settings), settings.device, LONGEST_DIGITS + 3)
    model.fit(_worked_batches(settings, seconds, place_values), settings.learning_rate)
    return lambda problems: [text[::-1] for text in model.ask(list(map(_prompt, problems)))]


def from_chat_model(source: Pretrained) -> Answerer:
    model, prompt = load_model(source, detect, "reference", 32), Template("arithmetic/reference")

    def answer(problems: Sequence[Problem]) -> list[str]:
        questions = [prompt.messages(problem=str(problem)) for problem in problems]
        longest = max(len(f"{each} = {each.answer}") for each in problems)
        room = Sampling(max_tokens=longest * 4 // 3 + 3)  # Thousands may be separated.
        answers = [""] * len(problems)
        for index, reply in model.generate(questions, room):
            if reply.error:
                raise AutoRuleError(f"{source.name} failed: {reply.error}. Name another reference.")
            answers[index] = re.sub(r"[\s,]|\.$", "", reply.text.rpartition("=")[2])
        return answers

    return answer


def _prompt(problem: Problem) -> str:
    return f"{str(problem.left)[::-1]}{problem.operator}{str(problem.right)[::-1]}="


def _worked_batches(
    settings: Settings, seconds: float, curriculum: bool
) -> Iterator[tuple[float, list[Record]]]:
    rng, start = random.Random(settings.seed), time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        done = elapsed / seconds
        # The curriculum reaches the full length about halfway.
        longest = min(TAUGHT_DIGITS, 2 + int(done * 6)) if curriculum else TAUGHT_DIGITS
        problems = [
            Problem.draw(rng, rng.randint(1, longest), rng.randint(1, longest))
            for _ in range(settings.batch_size)
        ]
        yield done, [(_prompt(problem), problem.answer[::-1]) for problem in problems]
