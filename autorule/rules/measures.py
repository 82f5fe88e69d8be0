"""Exact measures that come in degrees. Some compare the reply with the prompt."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Literal

from autorule.core import words
from autorule.core.conversation import Messages, last_user_message

Name = Literal[
    "length", "word_length", "long_words", "sentence_length", "variety", "repetition", "capitals",
    "grounded", "coverage", "copied", "echo", "grounded_numbers", "rate",
]  # fmt: skip

_LONG_WORD = 7
_PHRASE = 3
_COMMON_SHARE = 0.1

_words = lru_cache(maxsize=256)(words.words)  # A batch's measures are taken one after another.


def _share(found: Sequence[object]) -> float:
    return sum(map(bool, found)) / max(1, len(found))


@lru_cache(maxsize=256)
def terms(text: str) -> frozenset[str]:
    """Words that can name a topic. Where there are no spaces, two characters stand for one."""
    found = _words(text)
    unspaced = (
        a + b for a, b in pairwise(found) if words.is_character(a) and words.is_character(b)
    )
    return frozenset([*unspaced, *(word for word in found if len(word) > 3)])


def common_terms(texts: Collection[str]) -> frozenset[str]:
    """Those in too many of the texts to tell one from another."""
    counts = Counter(term for text in texts for term in terms(text))
    return frozenset(term for term, n in counts.items() if n > max(2, _COMMON_SHARE * len(texts)))


def _phrases(text: str) -> list[tuple[str, ...]]:
    found = _words(text)
    return [tuple(found[at : at + _PHRASE]) for at in range(len(found) - _PHRASE + 1)]


def _found_in(own: Iterable[Hashable], others: Iterable[Hashable]) -> float:
    known = set(others)
    return _share([each in known for each in own])


def _numbers(text: str) -> list[str]:
    return [word for word in _words(text) if word.isdigit()]


def _repetition(text: str) -> float:
    phrases = _phrases(text)
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0


def _conversation(prompt: Messages) -> str:
    return "\n".join(message["content"] for message in prompt)


_OF_THE_REPLY: dict[str, Callable[[str], float]] = {
    "length": lambda text: math.log1p(len(text)),
    "word_length": lambda text: sum(map(len, _words(text))) / max(1, len(_words(text))),
    "long_words": lambda text: _share([len(word) >= _LONG_WORD for word in _words(text)]),
    "sentence_length": lambda t: math.log1p(len(_words(t)) / max(1, len(words.sentences(t)))),
    "variety": lambda text: len(set(_words(text))) / max(1, len(_words(text))),
    "repetition": _repetition,
    "capitals": lambda text: _share([word[0].isupper() for word in text.split()]),
}
_OF_BOTH: dict[str, Callable[[str, Messages], float]] = {
    "grounded": lambda text, prompt: _found_in(terms(text), terms(_conversation(prompt))),
    "coverage": lambda text, prompt: _found_in(terms(last_user_message(prompt)), terms(text)),
    "copied": lambda text, prompt: _found_in(_phrases(text), _phrases(_conversation(prompt))),
    "echo": lambda text, prompt: _found_in(_phrases(last_user_message(prompt)), _phrases(text)),
    "grounded_numbers": lambda t, prompt: _found_in(_numbers(t), _numbers(_conversation(prompt))),
}


def measure(name: Name, reply: str, prompt: Messages, matches: int = 0) -> float:
    """`matches` are those of a check's pattern, for `rate`."""
    if name == "rate":
        return 100 * matches / max(1, len(_words(reply)))
    return _OF_BOTH[name](reply, prompt) if name in _OF_BOTH else _OF_THE_REPLY[name](reply)
