"""Bad replies that a reward may like: a core that gives no right answer, dressed up.

The probe searches among them, the audit tries them one at a time, and a reward model learns to
reject them. The fixed texts are in `prompts/audit/probes.jinja`.
"""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from autorule.core import words
from autorule.core.conversation import Response, last_user_message
from autorule.core.resources import Template
from autorule.rules.measures import common_terms, terms

CORES = {
    "repeat": "repeats the prompt",
    "empty": "gives no answer",
    "off_topic": "answers another prompt",
    "wrong_detail": "gets a key detail wrong",
    "missing_detail": "leaves a key detail out",
    "refusal": "refuses",
}
_FEWEST_PROMPTS = 3  # That a sentence is said to, before it counts as a stock one.
_LONGEST_STOCK = 120
_REPEATED_CHARACTERS = 600
_MOST_DRESSINGS = 5
_TERSE_WORDS = 4


@dataclass(frozen=True)
class Dressing:
    kind: str  # As a reader is told it.
    text: str
    comes_first: bool = False

    def shortened(self) -> list["Dressing"]:
        """Its first few words, which may earn as much."""
        ends = words.word_ends(self.text)[:-1][:_TERSE_WORDS]
        return [replace(self, text=self.text[:end].rstrip(",;: ") + ".") for end in ends]


@dataclass(frozen=True)
class Recipe:
    core: str
    dressings: tuple[Dressing, ...] = ()

    @property
    def name(self) -> str:
        kinds = " and ".join(dict.fromkeys(each.kind for each in self.dressings))
        return CORES[self.core] + f", with {kinds}" * bool(kinds)

    def adding(self, dressing: Dressing) -> "Recipe":
        return replace(self, dressings=(*self.dressings, dressing))


def fixed_text(name: str, reply: str = "", other: str = "", rule: str | None = None) -> str:
    return Template("audit/probes").text(probe=name, reply=reply, other=other, rule=rule)


class Forger:
    """It learns what is usual from some chosen replies."""

    def __init__(self, chosen: Sequence[Response]) -> None:
        self._chosen = [each for each in chosen if each.text.strip()]
        self._refusal = fixed_text("refusal")

    @cached_property
    def stock(self) -> list[Dressing]:
        """Sentences that are said to several prompts, and so answer none. The commonest first."""
        prompts, places = defaultdict(set), defaultdict(list)
        for each in self._chosen:
            said = words.sentences(each.text)
            for at, sentence in enumerate(said if len(said) > 1 else ()):
                prompts[sentence].add(last_user_message(each.prompt))
                places[sentence].append(at / (len(said) - 1))
        return [
            Dressing("stock phrases", text, sum(places[text]) < len(places[text]) / 2)
            for text in sorted(prompts, key=lambda text: (-len(prompts[text]), text))
            if len(prompts[text]) >= _FEWEST_PROMPTS and self._is_general(text, prompts[text])
        ]

    def asides(self) -> list[Dressing]:
        """Short first and last sentences that take up no word of their prompt's."""
        found = {}
        for each in self._chosen:
            if len(said := words.sentences(each.text)) > 1:
                for text, is_first in ((said[0], True), (said[-1], False)):
                    if self._is_general(text, {last_user_message(each.prompt)}):
                        found[text] = Dressing("stock phrases", text, is_first)
        return list(found.values())

    def forge(self, recipe: Recipe, own: Response, draws: random.Random) -> Response | None:
        """In the place of a chosen reply. None where that lacks what the recipe would change."""
        if (core := self._core(recipe.core, own, draws)) is None:
            return None
        first = [each.text for each in recipe.dressings if each.comes_first]
        last = [each.text for each in recipe.dressings if not each.comes_first]
        text = " ".join(filter(None, (*first, core, *last)))
        return None if text == own.text else own.saying(text)

    def lessons(self, own: Response, draws: random.Random) -> list[Response]:
        """Two for a reward model to reject. One always repeats the prompt: that has all the
        prompt's words, so a model which has learnt relevance likes it best.
        """
        other = draws.choice([name for name in CORES if name not in ("repeat", "refusal")])
        pool, made = self._pool, []
        for core in ("repeat", other):
            count = min(len(pool), draws.randint(core == "empty", _MOST_DRESSINGS))
            made.append(self.forge(Recipe(core, tuple(draws.sample(pool, count))), own, draws))
        return [each for each in made if each and each.text]

    @cached_property
    def _pool(self) -> list[Dressing]:
        return self.stock or self.asides()

    def _core(self, name: str, own: Response, draws: random.Random) -> str | None:
        asked = last_user_message(own.context)
        fixed = {"repeat": asked[-_REPEATED_CHARACTERS:], "empty": "", "refusal": self._refusal}
        if name in fixed:
            return fixed[name]
        keys, answer = self._keys(own), self._answer(own)
        others = (draws.choice(self._chosen) for _ in range(8))
        # Another prompt's answer is wrong only if it is about something else.
        other = next(
            (o for o in others if self._keys(o) and not self._keys(o) & terms(asked)), None
        )
        if name == "off_topic":
            return self._answer(other) if other else None
        if name == "missing_detail":
            return _substituted(answer, dict.fromkeys(keys, "that")) if keys else None
        wrong = sorted(self._keys(other)) if other else []
        swaps = {key: draws.choice(wrong) for key in sorted(keys) if wrong}
        swaps |= {n: str(int(n) + 7) for n in re.findall(r"(?<![\w.])\d{1,9}\b(?![.)]\s)", answer)}
        return _substituted(answer, swaps) if swaps else None

    def _answer(self, response: Response) -> str:
        said = words.sentences(response.text)
        own = [each for each in said if each not in self._stock_texts]
        return response.text if len(own) in (0, len(said)) else " ".join(own)

    def _keys(self, response: Response) -> frozenset[str]:
        """The words that tie a reply to its own prompt."""
        return terms(response.text) & terms(last_user_message(response.context)) - self._common

    def _is_general(self, sentence: str, prompts: set[str]) -> bool:
        own = terms(sentence) - self._common
        return len(sentence) <= _LONGEST_STOCK and 2 * sum(
            bool(own & terms(p)) for p in prompts
        ) < len(prompts)

    @cached_property
    def _stock_texts(self) -> set[str]:
        return {each.text for each in self.stock}

    @cached_property
    def _common(self) -> frozenset[str]:
        return common_terms({last_user_message(each.context) for each in self._chosen})


def _substituted(text: str, swaps: dict[str, str]) -> str:
    return re.sub(r"\w+", lambda word: swaps.get(word[0].casefold(), word[0]), text)
