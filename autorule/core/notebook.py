"""Tables for a notebook, in which users' and models' text stays text."""

from collections.abc import Iterable, Sequence
from html import escape


def html_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        texts = ("" if cell is None else escape(str(cell)) for cell in cells)
        return (
            "<tr>" + "".join(f'<{tag} style="text-align:left">{t}</{tag}>' for t in texts) + "</tr>"
        )

    body = line("th", header) + "".join(line("td", row) for row in rows)
    # The class keeps MathJax from reading prices as formulas.
    return f'<table class="tex2jax_ignore"><caption>{escape(caption)}</caption>{body}</table>'
