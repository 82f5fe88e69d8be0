"""Files of replies: one to a prompt, or several to choose from."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from autorule.core import resources
from autorule.core.chat import Response
from autorule.core.errors import UsageError
from autorule.core.readers import STDIN, Record, Source, name_of, read_fitting
from autorule.core.readers.cells import decoded, is_nan, literal, plain
from autorule.data.columns import Row, by_plain_names
from autorule.data.pairs import to_messages, to_response
from autorule.data.winners import LISTS, TEXTS

_PROMPTS = ("prompt", "instruction", "question", "query", "input")
_REPLIES = ("response", "output", "completion", "answer", "reply")
_NUMBERED = re.compile(rf"(?:{'|'.join(_REPLIES)}|candidate)_?(?:\d+|[a-z])")


class Answered(NamedTuple):
    response: Response
    own: Row  # The columns that were not read, as they were written.


class Candidates(NamedTuple):
    responses: dict[int, Response]  # By their place in the row, which may have gaps.
    places: int
    row: Row  # As it was written.
    own: Row
    is_text: bool  # As opposed to chat messages.


def read_replies(
    file: Source, named: Mapping[str, str], checklists: str | None = None
) -> list[Answered]:
    """`named` is `--map`, and each must be found. The config's `checklists` column need not."""
    columns = _Columns(file, named, checklists)

    def fits(names: Collection[str]) -> bool:
        has_both = columns.prompt(names) and columns.first("response", _REPLIES, names)
        return bool(has_both) or ("messages" in names and not named.keys() - {"rules"})

    found = []
    for where, row in columns.records(fits, "response"):
        asked, said = columns.prompt(row), columns.first("response", _REPLIES, row)
        if asked and said:
            prompt, reply, used = (
                columns.whole_prompt(row, asked),
                decoded(row[said]),
                [asked, said],
            )
            reply = "" if reply is None and said == "output" else reply  # As AlpacaEval takes it.
        else:
            *prompt, last = to_messages(decoded(row["messages"]), "user", where) or [None]
            reply, used = [last], ["messages"]
        response = to_response(prompt, reply, where, columns.checklist(row))
        found.append(Answered(response, row.own_columns(*used, columns.rules)))
    return found


def read_candidates(
    file: Source, named: Mapping[str, str], checklists: str | None = None
) -> list[Candidates]:
    """A row's replies are a list, or stand in columns such as `response_1` and `response_2`."""
    columns = _Columns(file, named, checklists)

    def holding(names: Collection[str]) -> list[str]:
        if (
            listed := columns.first("responses", ("responses", *LISTS), names)
        ) or "responses" in named:
            return [listed] if listed else []
        numbered = [name for name in names if _NUMBERED.fullmatch(name) and name not in LISTS]
        return sorted(numbered, key=lambda name: (len(name), name)) if len(numbered) > 1 else []

    found = []
    for where, row in columns.records(lambda n: columns.prompt(n) and holding(n), "responses"):
        asked, held = str(columns.prompt(row)), holding(row)
        prompt = columns.whole_prompt(row, asked)
        replies = (
            _listed(row[held[0]], where)
            if len(held) == 1
            else [None if row[n] == "" else decoded(row[n]) for n in held]
        )
        replies = [None if is_nan(each) else _bare(each) for each in replies]
        responses = {
            at: to_response(prompt, each, where, columns.checklist(row))
            for at, each in enumerate(replies)
            if each is not None
        }
        own = row.own_columns(asked, *held)
        is_text = not any(isinstance(each, list | dict) for each in (prompt, *replies))
        found.append(Candidates(responses, len(replies), row.own_columns(), own, is_text))
    return found


class _Columns:
    def __init__(self, file: Source, named: Mapping[str, str], checklists: str | None) -> None:
        self._file, self._named = file, named
        self.rules = plain(named.get("rules") or checklists or "")

    def first(self, field: str, usual: Collection[str], names: Collection[str]) -> str | None:
        wanted = [plain(self._named[field])] if field in self._named else usual
        return next((name for name in wanted if name in names), None)

    def prompt(self, names: Collection[str]) -> str | None:
        return self.first("prompt", _PROMPTS, names)

    def whole_prompt(self, row: Record, name: str) -> Any:
        """Alpaca's rows keep a part of it in `input`. A column that `--map` names is the whole."""
        prompt, more = decoded(row[name]), row.get("input")
        is_split = name == "instruction" and "prompt" not in self._named and isinstance(prompt, str)
        return (
            f"{prompt}\n{more}" if is_split and isinstance(more, str) and more.strip() else prompt
        )

    def checklist(self, row: Record) -> Any:
        return self.rules and row.get(self.rules)

    def records(self, fits: Any, field: str) -> Iterator[tuple[str, Record]]:
        file, named = self._file, self._named
        path = file
        if isinstance(file, str | Path):
            is_stream = str(file) == STDIN or Path(file).is_fifo()
            path = Path(file) if is_stream else resources.resolve(file, "samples")
        needed = " and ".join(f"`{plain(named.get(each, each))}`" for each in ("prompt", field))
        has_checklists = False
        for where, row in read_fitting(path, fits, needed):
            has_checklists |= self.rules in row
            yield where, row
        if "rules" in named and not has_checklists:
            raise UsageError(
                f"--map names {named['rules']}, which no row of {name_of(file)} has. Check it."
            )


def _listed(cell: Any, where: str) -> list[Any]:
    if not isinstance(items := literal(cell) if isinstance(cell, str) else cell, list | tuple):
        raise UsageError(f'{where}: the replies must be a list, as in ["One.", "Another."].')
    return list(items)


def _bare(reply: Any) -> Any:
    """A reply may come with its model's name, or the like."""
    if not isinstance(reply, dict) or "role" in reply:
        return reply
    fields = by_plain_names(reply)
    return next((fields[name] for name in TEXTS if name in fields), reply)
