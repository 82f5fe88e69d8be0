"""Files of replies: one to a prompt, or several to choose from."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from autorule.core import resources
from autorule.core.conversation import Response
from autorule.core.errors import UsageError
from autorule.core.readers import STDIN, Record, Source, name_of, read_fitting
from autorule.core.readers.cells import decoded, is_nan, literal, plain
from autorule.data import columns
from autorule.data.columns import Row, by_plain_names
from autorule.data.pairs import (
    Dropped,
    Prompt,
    judgeable,
    to_continuation,
    to_messages,
    to_prompt,
    to_response,
)
from autorule.data.prompts import ADDED_TO_A_PROMPT, PROMPTS, prompt_in, with_system
from autorule.data.winners import LISTS, TEXTS
from autorule.rules.checklists import to_checklist

_REPLIES = ("response", "output", "completion", "answer", "reply", "solution_str")
_WHOLE = ("messages", "conversations", "conversation")
_NUMBERED = re.compile(rf"({'|'.join(_REPLIES)}|candidate)_?(?:\d+|[a-z])")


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
    reader = _Reader(file, named, checklists)

    def fits(names: Collection[str]) -> bool:
        has_both = reader.asked(names) and reader.first("response", _REPLIES, names)
        is_whole = any(name in names for name in _WHOLE)
        return bool(has_both) or (is_whole and not named.keys() & {"prompt", "response"})

    return [reader.answered(row, where) for where, row in reader.records(fits, "response")]


def response_in(row: Record, where: str) -> Response:
    """Of a row that has a `prompt` and a `response`."""
    return _Reader([], {}, None).answered(row, where).response


def read_candidates(
    file: Source, named: Mapping[str, str], checklists: str | None = None
) -> list[Candidates]:
    """A row's replies are a list, or stand in columns such as `response_1` and `response_2`."""
    reader = _Reader(file, named, checklists)

    def holding(names: Collection[str]) -> list[str]:
        listed = reader.first("responses", ("responses", *LISTS), names)
        if listed or "responses" in named:
            return [listed] if listed else []
        numbered = [m for name in names if (m := _NUMBERED.fullmatch(name)) and name not in LISTS]
        held = {name for match in numbered for name in (match[0], match[1]) if name in names}
        return sorted(held, key=lambda name: (len(name), name)) if len(held) > 1 else []

    found = []
    for where, row in reader.records(lambda n: reader.asked(n) and holding(n), "responses"):
        asked, held = str(reader.asked(row)), holding(row)
        prompt = reader.prompt(row, where)
        if len(held) == 1:
            replies = _listed(reader.cell("responses", held[0], row, where), where)
        else:
            replies = [None if row[name] == "" else _reply(row[name], row[asked]) for name in held]
        replies = [None if is_nan(each) else _bare(each) for each in replies]
        responses = {
            at: to_response(prompt, each, where, reader.checklist(row))
            for at, each in enumerate(replies)
            if each is not None
        }
        cells = (decoded(reader.cell("prompt", asked, row, where)), *replies)
        is_text = len(prompt) == 1 and not any(isinstance(c, list | dict | tuple) for c in cells)
        own = row.own_columns(asked, *held)
        found.append(Candidates(responses, len(replies), row.own_columns(), own, is_text))
    return found


class _Reader:
    def __init__(self, file: Source, named: Mapping[str, str], checklists: str | None) -> None:
        self._file, self._named = file, named
        self._rules = named.get("rules") or checklists

    def first(self, field: str, usual: Collection[str], names: Collection[str]) -> str | None:
        """The column that holds a field, perhaps deep inside."""
        if path := self._named.get(field):
            usual = [plain(each) for each in (path, *columns.steps(path)[:1])]
        return next((name for name in usual if name in names), None)

    def asked(self, names: Collection[str]) -> str | None:
        return self.first("prompt", (*PROMPTS, "messages"), names)

    def cell(self, field: str, name: str, row: Record, where: str) -> Any:
        if (cell := columns.look_up(row, self._named.get(field, name))) is columns.ABSENT:
            raise UsageError(f"{where}: --map names {self._named[field]}, which is not there.")
        return cell

    def prompt(self, row: Record, where: str) -> Prompt:
        """A column that `--map` names is the whole of it, but for the system prompt."""
        cells = {name: None if is_nan(cell) else decoded(cell) for name, cell in row.items()}
        if "prompt" in self._named:
            cells = {name: cell for name, cell in cells.items() if name not in ADDED_TO_A_PROMPT}
        for field in self._named.keys() & {"prompt", "system"}:
            cells[field] = decoded(self.cell(field, field, row, where))
        with judgeable(where):
            return with_system(to_prompt(prompt_in(cells, where), where), cells, where)

    def answered(self, row: Record, where: str) -> Answered:
        asked, said = self.asked(row), self.first("response", _REPLIES, row)
        if asked and said:
            reply = _reply(self.cell("response", said, row, where), row[asked])
            reply = "" if reply is None and said == "output" else reply  # As AlpacaEval takes it.
            prompt = self.prompt(row, where)
            used = [
                plain(self._named.get(k, v)) for k, v in (("prompt", asked), ("response", said))
            ]
        else:
            used = [next(name for name in _WHOLE if name in row)]
            with judgeable(where):
                turns = to_messages(decoded(row[used[0]]), "user", where)
            start = next((at for at, turn in enumerate(turns) if turn.is_policy), len(turns))
            prompt, reply = with_system(to_prompt(turns[:start], where), row, where), turns[start:]
        with judgeable(where):
            said_turns = to_continuation(reply, f"{where}, response")
        response = Response.of(prompt, said_turns, to_checklist(self.checklist(row), where))
        return Answered(response, row.own_columns(*used, plain(self._rules or "")))

    def checklist(self, row: Record) -> Any:
        cell = columns.look_up(row, self._rules) if self._rules else None
        return None if cell is columns.ABSENT else cell

    def records(self, fits: Any, field: str) -> Iterator[tuple[str, Record]]:
        file, named = self._file, self._named
        path = file
        if isinstance(file, str | Path):
            is_stream = str(file) == STDIN or Path(file).is_fifo()
            path = Path(file) if is_stream else resources.resolve(file, "samples")
        needed = " and ".join(f"`{plain(named.get(each, each))}`" for each in ("prompt", field))
        has_checklists = False
        for where, row in read_fitting(path, fits, needed):
            has_checklists |= columns.look_up(row, self._rules or "-") is not columns.ABSENT
            yield where, row
        if "rules" in named and not has_checklists:
            raise UsageError(
                f"--map names {named['rules']}, which no row of {name_of(file)} has. Check it."
            )


def _reply(cell: Any, prompt: Any) -> Any:
    """A sheet's reader has already decoded messages. In a file that can hold lists, a string is
    what the policy wrote, unless the prompt shows that messages were saved as JSON.
    """
    if (value := decoded(cell)) is cell or decoded(prompt) is not prompt:
        return value
    if isinstance(value, dict):
        return cell
    with suppress(Dropped, UsageError):
        *earlier, last = to_messages(value, "assistant", "A reply")
        return (*earlier, last._replace(unsure=cell))
    return cell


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
