"""Tables for pandas, notebooks and model cards. In each, users' and models' text stays text."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

Row = dict[str, Any]


class Tabular:
    def records(self) -> list[Row]:
        raise NotImplementedError

    def to_pandas(self) -> Any:
        """Nested values become columns with dotted names, such as `agreement.low`."""
        import pandas

        return pandas.json_normalize(self.records())


@dataclass
class Table(Tabular):
    """The rows that a command prints. Given `write`, each goes there at once, and is not kept."""

    write: Callable[[Row], object] | None = field(default=None, repr=False)
    rows: list[Row] = field(default_factory=list)
    count: int = 0

    def add(self, row: Row) -> None:
        (self.write or self.rows.append)(row)
        self.count += 1

    def records(self) -> list[Row]:
        return self.rows

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)


def html_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        texts = ("" if cell is None else escape(str(cell)) for cell in cells)
        return (
            "<tr>" + "".join(f'<{tag} style="text-align:left">{t}</{tag}>' for t in texts) + "</tr>"
        )

    body = line("th", header) + "".join(line("td", row) for row in rows)
    # The class keeps MathJax from reading prices as formulas.
    return f'<table class="tex2jax_ignore"><caption>{escape(caption)}</caption>{body}</table>'


def as_text(text: object) -> str:
    return re.sub(r"([\\`*|<>\[\]&])", r"\\\1", " ".join(str(text).split()))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [map(as_text, header), ["---"] * len(header), *(map(as_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
