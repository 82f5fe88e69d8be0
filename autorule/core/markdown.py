"""Users' and models' text in a model card, where it must stay text."""

import re
from collections.abc import Sequence


def as_text(text: object) -> str:
    return re.sub(r"([\\`*|<>\[\]&])", r"\\\1", " ".join(str(text).split()))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [map(as_text, header), ["---"] * len(header), *(map(as_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
