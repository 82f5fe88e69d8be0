"""Rule files as people keep them: YAML, JSON, a sheet, Markdown or plain lines."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from autorule.core.errors import UsageError
from autorule.core.files import parse_json, read_text
from autorule.core.logs import logger
from autorule.core.readers import read_file
from autorule.core.readers.cells import number
from autorule.core.schema import parse_yaml
from autorule.rules.checklists import names_the_text, rules_of
from autorule.rules.rule import LIST_MARKER, MAX_RULES

_SHEETS = (".csv", ".tsv", ".xlsx", ".parquet")
_YAML = re.compile(r"(?m)^(rules: *(\[|$)|format: *.?\d|\s*- (text|id): )")
_RULER = re.compile(r"\s*([-=_*])\1{2,}\s*")
_LABEL = re.compile(r"^\*\*[^*]{1,40}(?::\*\*|\*\*\s*[:\u2013\u2014-])\s+(?=\S+ \S+ \S)")


def read_values(path: Path) -> Any:
    """A list of rules, or a mapping that holds one."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".parquet", ".jsonl", ".ndjson"):
        return _rows(path)
    text = read_text(path)
    if suffix in (".yaml", ".yml"):
        return parse_yaml(text, str(path)) or []
    if suffix == ".json":
        return parse_json(text, str(path))
    if suffix in _SHEETS:
        return _rows(path) if _has_header(text) else _bare_cells(text, path)
    if suffix in (".md", ".markdown"):
        return _markdown(text, path)
    if _YAML.search(text) or re.match(r'\s*[\[{]\s*["{]', text):
        return parse_yaml(text, f"{path}, which looks like YAML,")
    return _lines(text.splitlines())


def _rows(path: Path) -> list[Any]:
    rules: list[Any] = []
    rows = read_file(path, lambda names: any(map(names_the_text, names)))
    for where, row in islice(rows, MAX_RULES + 1):
        if isinstance(row, UsageError):
            raise row
        if isinstance(row, dict) and not any(map(names_the_text, row)):
            raise UsageError(f"{where}: no column holds the rules. Head theirs `text`.")
        rules += rules_of([row], where)
    return rules


def _has_header(text: str) -> bool:
    cells = (re.split(r"[,;\t|]", line) for line in text.splitlines()[:50])
    return any(names_the_text(cell) for row in cells for cell in row)


def _bare_cells(text: str, path: Path) -> list[str]:
    """A rule a line. A spreadsheet quotes one that has a comma, and a person does not."""
    lines = []
    for line in text.splitlines():
        cells = [each for each in re.split(r"[,;\t]", line) if each.strip()]
        if len(cells) > 1 and number(cells[-1]) is not None:
            raise UsageError(f"{path} has columns but no header. Add one, such as text,weight.")
        line = line.rstrip(",;\t ")
        with suppress(csv.Error, ValueError):
            (line,) = next(csv.reader([line], strict=True))
        lines.append(line)
    return _lines(lines)


def _lines(lines: Sequence[str]) -> list[str]:
    """Comments, rulers, titles and lead-ins are no rules. A bullet's indented lines are its own."""
    rules: list[str] = []
    is_bullet = False
    for line, following in pairwise([*lines, ""]):
        is_title = _RULER.fullmatch(following) and not (rules or LIST_MARKER.match(line))
        if is_title or not _is_rule(line):
            is_bullet = False
        elif is_bullet and line[0].isspace() and not LIST_MARKER.match(line):
            rules[-1] += f" {line.strip()}"
        else:
            rules.append(line.rstrip())
            is_bullet = bool(LIST_MARKER.match(line))
    return rules


def _is_rule(line: str) -> bool:
    text = line.strip()
    is_markup = text.startswith("#") or _RULER.fullmatch(text)
    return bool(text) and not (is_markup or text.endswith((":", "\uff1a")) or names_the_text(text))


def _markdown(text: str, path: Path) -> list[Any]:
    """Its list items and tables' rows, or else its paragraphs' lines."""
    from markdown_it import MarkdownIt
    from markdown_it.tree import SyntaxTreeNode

    parser = MarkdownIt().enable("table")
    root = SyntaxTreeNode(parser.parse(re.sub(r"(?s)\A---\n\w+:.*?\n---\n", "", text)))

    def words(source: str) -> str:
        """Without emphasis, links or a bold label. Code keeps its marks."""
        source = _LABEL.sub("", re.sub(r"^\[[ xX]\]\s+", "", source))
        tokens = parser.parseInline(source)[0].children or []
        marked = {"code_inline": "`{}`", "softbreak": " ", "hardbreak": " "}
        kept = (each for each in tokens if not each.content.startswith("<!--"))
        return "".join(marked.get(each.type, "{}").format(each.content) for each in kept).strip()

    def listed(node: Any) -> Iterator[Any]:
        if node.type == "table":
            header, *rows = (
                [words(cell.children[0].content) for cell in row.children]
                for part in node.children
                for row in part.children
            )
            if not any(map(names_the_text, header)):
                raise UsageError(f"{path}: no column of its table holds the rules. Head it `Rule`.")
            yield from rules_of([dict(zip(header, row, strict=False)) for row in rows], str(path))
        elif node.type == "list_item":
            own = " ".join(
                words(c.children[0].content) for c in node.children if c.type == "paragraph"
            )
            has_sublist = any(each.type.endswith("_list") for each in node.children)
            if _is_rule(own) and (own[-1] in ".!\u3002" or not has_sublist):
                yield own
        for child in node.children:
            yield from listed(child)

    prose = [node.children[0].content for node in root.children if node.type == "paragraph"]
    lines = _lines([words(line) for each in prose for line in each.splitlines()])
    if not (rules := list(listed(root))):
        return lines
    if lines:
        logger.info(f"{path}: only its lists and tables are read, and not {lines[0]!r:.60}.")
    return rules
