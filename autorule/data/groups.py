"""Which rows are not independent, and so must share a split and count as one in a test.

Those are spellings of one prompt, turns of one dialogue, and rows that `--map group` joins.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from hashlib import blake2b
from itertools import accumulate
from unicodedata import normalize

from autorule.data.pairs import Example, PreferencePair, Prompt

_OPENING_TURNS = 4
# Beyond both of these, what prompts share is a greeting or a template, and no dialogue.
_LONGEST_DIALOGUE, _LARGEST_SHARE = 12, 0.1
_MARKS = re.compile(r"[^\w\s]+")
_USUAL_MARKS = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--", "\u200b\ufeff\u00ad"
)

Keys = tuple[str, ...]


def _spelling(text: str) -> str:
    """Without differences of case, spacing, quotation marks or a last stop."""
    text = text if text.isascii() else normalize("NFKC", text).translate(_USUAL_MARKS)
    return " ".join(text.casefold().split()).rstrip(".?!\u3002 ")


def _hash(*texts: str) -> str:
    return blake2b("\0".join(texts).encode(), digest_size=6).hexdigest()


def content_key(example: Example, swapped: bool = False) -> int:
    """Equal for two spellings of one row. Replies that differ only so are compared as written."""
    if not isinstance(example, PreferencePair):
        return hash(tuple(_spelling(message["content"]) for message in example))
    written = [tuple(t.written for t in side) for side in (example.chosen, example.rejected)]
    spelt = [tuple(map(_spelling, side)) for side in written]
    first, second = spelt if spelt[0] != spelt[1] else written
    return hash((content_key(example.prompt), *((second, first) if swapped else (first, second))))


def opening_keys(prompt: Prompt) -> Keys:
    """Hashes of the user's first message, of the first two, and so on; then of the whole."""
    texts = [
        "".join(_MARKS.sub("", _spelling(m["content"])).split()) or m["content"] for m in prompt
    ]
    asked = [text for text, m in zip(texts, prompt, strict=True) if m["role"] == "user"]
    openings = list(map(_hash, accumulate(asked[:_OPENING_TURNS])))
    return tuple(openings) if len(asked) == len(texts) == 1 else (*openings, _hash(*texts))


def dialogues(keys: Sequence[Keys]) -> list[str]:
    """For each prompt, its shortest opening that is no stock one."""
    distinct = {each[-1]: each for each in keys}.values()
    sharing = Counter(key for each in distinct for key in set(each))
    most = min(max(_LONGEST_DIALOGUE, _LARGEST_SHARE * len(distinct)), len(distinct) - 1)
    return [next((key for key in each if sharing[key] <= most), each[-1]) for each in keys]


def joined(dialogue_keys: Sequence[str], named: Sequence[str | None]) -> list[Hashable]:
    """Each row's group. A prompt joins the named groups that it is in, unless it is a stock one."""
    spans = defaultdict(set)
    for key, name in zip(dialogue_keys, named, strict=True):
        if name is not None:
            spans[key].add(name)
    count = len(set(named) - {None})
    most = min(max(_LONGEST_DIALOGUE, _LARGEST_SHARE * count), max(1, count - 1))
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while (parent := parents.get(name, name)) != name:
            parents[name] = parents.get(parent, parent)
            name = parent
        return name

    for names in (each for each in spans.values() if len(each) <= most):
        first, *others = sorted(set(map(root, names)))
        parents |= dict.fromkeys(others, first)
    borrowed = {key: min(names) for key, names in spans.items() if len(names) <= most}
    found = [borrowed.get(k) if n is None else n for k, n in zip(dialogue_keys, named, strict=True)]
    return [k if n is None else (root(n),) for k, n in zip(dialogue_keys, found, strict=True)]
