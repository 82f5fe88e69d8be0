"""Read a source once, keeping a small entry for each row. Its text is fetched when it is needed."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.files import digest
from autorule.core.logs import logger
from autorule.data.checklists import Checklist
from autorule.data.pairs import Dropped, Example, PreferencePair, Prompt, id_of, position, prompt_of
from autorule.data.readers import Rows
from autorule.data.winners import AmbiguousError

REPEATED, BROKEN = "repeated", "broken"
OUTVOTED, SPLIT_VOTE = "outvoted by opposite votes", "with as many opposite votes"

_HELD_CHARACTERS = 30_000_000  # Sources up to this size stay in memory, and are read only once.
_SHOWN_BAD_ROWS = 3


class Entry(NamedTuple):
    id: str
    row: int
    position: float  # Of its prompt, so equal for equal prompts.
    characters: int
    chosen_characters: int  # 0 for a bare prompt.
    rejected_characters: int


@dataclass
class Scan:
    read: Callable[[], Rows]
    convert: Callable[[Any, str], Example]
    checklists: Mapping[str, Checklist]  # By the hash of their prompt. `convert` fills it.
    entries: list[Entry] = field(default_factory=list)
    _held: dict[str, Example] | None = field(default_factory=dict)

    def run(self, seed: int, skip_bad_rows: bool, dropped: Counter[str]) -> "Scan":
        first: dict[str, Entry] = {}
        repeats: Counter[str] = Counter()
        opposites: dict[str, str] = {}
        size = 0
        for row, where, example in self._examples(skip_bad_rows, dropped):
            entry = _entry(example, row, seed)
            if bool(entry.chosen_characters) != bool(
                next(iter(first.values()), entry).chosen_characters
            ):
                raise UsageError(
                    f"{where}: pairs and bare prompts are mixed. Give each its own file."
                )
            if first.setdefault(entry.id, entry) is not entry:
                repeats[entry.id] += 1
                continue
            if isinstance(example, PreferencePair) and (other := example.swapped().id) in first:
                opposites |= {entry.id: other, other: entry.id}
            size += entry.characters
            if self._held is not None:
                self._held[entry.id] = example
                self._held = self._held if size <= _HELD_CHARACTERS else None

        for id_, other in opposites.items():
            if repeats[id_] <= repeats[other]:
                dropped[OUTVOTED if repeats[id_] < repeats[other] else SPLIT_VOTE] += (
                    repeats[id_] + 1
                )
                del first[id_]
        dropped[REPEATED] += sum(count for id_, count in repeats.items() if id_ in first)
        self.entries = list(first.values())
        return self

    def stream(self, entries: Sequence[Entry]) -> Iterator[Example]:
        """The examples of some entries, in the source's order."""
        return map(self._with_checklist, self._stream(entries))

    def as_written(self) -> Iterator[tuple[Any, Example | str]]:
        """Every row, with its example or with why it gives none. A broken one may be None."""
        for where, raw in self.read():
            try:
                if isinstance(raw, UsageError):
                    raise raw
                yield raw, self._with_checklist(self.convert(raw, where))
            except Dropped as reason:
                yield raw, str(reason)
            except UsageError:
                yield raw if isinstance(raw, dict) else None, BROKEN

    def checklist(self, prompt: Prompt) -> Checklist:
        return self.checklists.get(digest(prompt), ())

    def _with_checklist(self, example: Example) -> Example:
        if self.checklists and isinstance(example, PreferencePair):
            return replace(example, checklist=self.checklist(example.prompt))
        return example

    def _stream(self, entries: Sequence[Entry]) -> Iterator[Example]:
        if self._held is None:
            return (example for _, example in self.reread(entries))
        return (self._held[entry.id] for entry in sorted(entries, key=lambda entry: entry.row))

    def reread(self, entries: Sequence[Entry]) -> Iterator[tuple[Any, Example]]:
        """Some entries' rows as they are written, each with its example."""
        wanted = {entry.row: entry.id for entry in entries}
        for row, (where, raw) in enumerate(self.read() if wanted else ()):
            if row in wanted:
                if id_of(example := self.convert(raw, where)) != wanted.pop(row):
                    break
                yield raw, example
                if not wanted:
                    return
        if entries:
            raise AutoRuleError("The data changed while it was read. Run the command again.")

    def _examples(
        self, skip_bad_rows: bool, dropped: Counter[str]
    ) -> Iterator[tuple[int, str, Example]]:
        for row, (where, raw) in enumerate(self.read()):
            try:
                if isinstance(raw, UsageError):
                    raise raw
                example = self.convert(raw, where)
            except Dropped as reason:
                dropped[str(reason)] += 1
            except AmbiguousError:
                raise
            except UsageError as error:
                if not skip_bad_rows:
                    hint = "\nTo go on without such rows, pass --skip-bad-rows." if row else ""
                    raise UsageError(f"{error}{hint}") from None
                dropped[BROKEN] += 1
                if dropped[BROKEN] <= _SHOWN_BAD_ROWS:
                    logger.warning(f"skipped {error}")
            else:
                yield row, where, example


def _entry(example: Example, row: int, seed: int) -> Entry:
    place = position(prompt_of(example), seed)
    if not isinstance(example, PreferencePair):
        return Entry(id_of(example), row, place, sum(len(m["content"]) for m in example), 0, 0)
    replies = (len(side[-1]["content"]) for side in (example.chosen, example.rejected))
    return Entry(example.id, row, place, sum(map(len, example.texts)), *replies)
