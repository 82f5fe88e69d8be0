"""What the rule-trained model is compared with: worked examples, and a prompted chat model."""

import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autorule.arithmetic.model import ByteModel, Record, new_network
from autorule.arithmetic.settings import Settings
from autorule.core.errors import AutoRuleError
from autorule.core.hardware import detect
from autorule.core.models import Pretrained
from autorule.core.prompts import Prompt
from autorule.llm import Sampling, load_model

TAUGHT_DIGITS = 5
LONGEST_DIGITS = 40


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
    model, prompt = load_model(source, detect, "reference", 32), Prompt("arithmetic/reference")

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
