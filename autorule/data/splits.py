"""Read a source once, and split it by group into train, select and test.

Each row leaves a small entry. Its text is fetched when it is needed.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from autorule.core.config import DataConfig
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.files import digest
from autorule.core.logs import logger
from autorule.core.readers import Rows
from autorule.data import groups
from autorule.data.columns import Unused
from autorule.data.pairs import Dropped, Example, PreferencePair, Prompt, id_of, position, prompt_of
from autorule.data.winners import AmbiguousError
from autorule.rules.checklists import Checklist, as_rows

REPEATED, BROKEN = "repeated", "broken"
OUTVOTED, SPLIT_VOTE = "outvoted by opposite votes", "with as many opposite votes"

_HELD_CHARACTERS = 30_000_000  # Sources up to this size stay in memory, and are read only once.
_SHOWN_BAD_ROWS = 3


class Entry(NamedTuple):
    id: str
    row: int
    position: float  # From 0 to 1, which decides its split.
    characters: int
    chosen_characters: int  # 0 for a bare prompt.
    rejected_characters: int
    openings: groups.Keys
    named_group: str | None
    group: float = 0  # The position of one of its group's prompts.


@dataclass
class Scan:
    read: Callable[[], Rows]
    convert: Callable[[Any, str], Example]
    checklists: Mapping[str, Checklist]  # By the hash of their prompt. `convert` fills it.
    group_of: Callable[[Any], str | None]
    entries: list[Entry] = field(default_factory=list)
    _held: dict[str, Example] | None = field(default_factory=dict)

    def run(self, seed: int, config: DataConfig, dropped: Counter[str]) -> "Scan":
        """Of a row's spellings, the same one is kept in any order of rows."""
        key_of = groups.content_key if config.grouping == "opening" else _exact_key
        kept: dict[Hashable, Entry] = {}
        repeats: Counter[Hashable] = Counter()
        opposites: dict[Hashable, Hashable] = {}
        size = 0
        for row, where, raw, example in self._examples(config.skip_bad_rows, dropped):
            entry, key = _entry(example, row, seed, self.group_of(raw)), key_of(example)
            first = next(iter(kept.values()), entry)
            if bool(entry.chosen_characters) != bool(first.chosen_characters):
                raise UsageError(
                    f"{where}: pairs and bare prompts are mixed. Give each its own file."
                )
            if key in kept:
                repeats[key] += 1
                if (kept[key].characters, kept[key].id) <= (entry.characters, entry.id):
                    continue
            kept[key] = entry
            if isinstance(example, PreferencePair) and (other := key_of(example, True)) in kept:
                opposites |= {key: other, other: key}
            size += entry.characters
            if self._held is not None:
                self._held[entry.id] = example
                self._held = self._held if size <= _HELD_CHARACTERS else None
        for key, other in opposites.items():
            if repeats[key] <= repeats[other]:
                dropped[OUTVOTED if repeats[key] < repeats[other] else SPLIT_VOTE] += (
                    repeats[key] + 1
                )
                del kept[key]
        dropped[REPEATED] += sum(count for key, count in repeats.items() if key in kept)
        self.entries = list(kept.values())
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
    ) -> Iterator[tuple[int, str, Any, Example]]:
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
                yield row, where, raw, example


def _exact_key(example: Example, swapped: bool = False) -> Hashable:
    return id_of(example.swapped() if swapped and isinstance(example, PreferencePair) else example)


def _entry(example: Example, row: int, seed: int, named: str | None) -> Entry:
    prompt = prompt_of(example)
    sizes = [sum(len(message["content"]) for message in prompt), 0, 0]
    if isinstance(example, PreferencePair):
        replies = (len(side[-1].written) for side in (example.chosen, example.rejected))
        sizes = [sum(map(len, example.texts)), *replies]
    whole, chosen, rejected = sizes
    place, openings = position(prompt, seed), groups.opening_keys(prompt)
    return Entry(id_of(example), row, place, whole, chosen, rejected, openings, named)


def assign_groups(scans: Sequence[Scan], seed: int, config: DataConfig) -> None:
    """A group stands where its shortest row's prompt does, so a lone prompt stands by its hash."""
    entries = [entry for scan in scans for entry in scan.entries]
    dialogues = groups.dialogues([entry.openings for entry in entries])
    found = groups.joined(dialogues, [entry.named_group for entry in entries])
    places: dict[Hashable, float] = {}
    for at in sorted(range(len(entries)), key=lambda at: (entries[at].characters, entries[at].id)):
        places.setdefault(found[at], entries[at].position)
    shared = Counter(places.values())  # Named groups may all have one prompt.
    places = {g: p if shared[p] == 1 else position(g, seed) for g, p in places.items()}
    own, moves = iter(map(places.__getitem__, found)), config.grouping == "opening"
    for scan in scans:
        scan.entries = [
            entry._replace(group=place, position=place if moves else entry.position)
            for entry, place in zip(scan.entries, own, strict=False)
        ]


@dataclass(frozen=True)
class Split:
    """Text is loaded on first use of `pairs` or `prompts`. `sample` loads only what it returns."""

    entries: Sequence[Entry]
    source: Scan

    def __len__(self) -> int:
        return len(self.entries)

    @cached_property
    def pairs(self) -> tuple[PreferencePair, ...]:
        both = zip(self._examples, self.entries, strict=True)
        return tuple(replace(p, group=e.group) for p, e in both if isinstance(p, PreferencePair))

    @cached_property
    def prompts(self) -> tuple[Prompt, ...]:
        """Each once."""
        return tuple({digest(each): each for each in map(prompt_of, self._examples)}.values())

    @cached_property
    def hash(self) -> str:
        return digest([entry.id for entry in self.entries])

    def where(self, keep: Callable[[Entry], bool]) -> "Split":
        return Split([entry for entry in self.entries if keep(entry)], self.source)

    def first(self, count: int) -> "Split":
        return Split(self.entries[:count], self.source)

    def sample(self, count: int, seed: object, max_characters: int | None = None) -> "Split":
        """In hash order, so that a larger sample holds the smaller one."""
        fitting = (e for e in self.entries if e.characters <= (max_characters or e.characters))
        chosen = heapq.nsmallest(count, fitting, key=lambda entry: digest([seed, entry.id]))
        return Split(chosen, self.source)

    def stream(self) -> Iterator[Example]:
        return self.source.stream(self.entries)

    @cached_property
    def _examples(self) -> list[Example]:
        by_id = {id_of(example): example for example in self.stream()}
        return [by_id[entry.id] for entry in self.entries]


@dataclass(frozen=True)
class Splits:
    name: str
    revision: str
    train: Split
    select: Split
    test: Split
    dropped: Counter[str]
    layouts: Counter[str]
    unused: Unused = field(default_factory=Unused)
    seed: int = 0

    @property
    def parts(self) -> dict[str, Split]:
        return {"train": self.train, "select": self.select, "test": self.test}

    @property
    def scans(self) -> list[Scan]:
        """The source, then its own test split if it has one."""
        return list({id(part.source): part.source for part in self.parts.values()}.values())

    @property
    def has_own_test(self) -> bool:
        return self.test.source is not self.train.source

    @property
    def has_pairs(self) -> bool:
        return any(part.entries[0].chosen_characters for part in self.parts.values() if part)

    def checklist(self, prompt: Prompt) -> Checklist:
        return self.train.source.checklist(prompt)

    @cached_property
    def checklist_inputs(self) -> dict[str, str]:
        """For a stage's fingerprint. Empty where no row has rules of its own."""
        rows = {key: as_rows(each) for key, each in self.train.source.checklists.items()}
        return {"checklists": digest(rows)} if rows else {}

    def is_from(self, name: str | None, revision: str | None) -> bool:
        """Either will do: a file can be renamed, or grow."""
        return name == self.name or revision == self.revision

    def require_pairs(self, purpose: str) -> None:
        if not self.has_pairs:
            raise UsageError(
                f"{self.name} has prompts only. {purpose} needs chosen and rejected replies; "
                "if they are there, name their columns with --map."
            )

    def __str__(self) -> str:
        train, select, test = map(len, self.parts.values())
        unit = "pairs" if self.has_pairs else "prompts"
        drops = ", ".join(f"{count} {reason}" for reason, count in self.dropped.items() if count)
        sizes = f"{self.name}: {train} train, {select} select and {test} test {unit}."
        return f"{sizes} Dropped: {drops}." if drops else sizes


def split_by_prompt(
    main: Scan, own_test: Scan | None, config: DataConfig, dropped: Counter[str]
) -> tuple[Split, Split, Split]:
    """Train, select and test. No group is in two of them, and row order changes nothing."""
    entries = _in_order(main.entries)
    if own_test is None:
        last = sorted(entries, key=lambda entry: -entry.position)
        test = _capped((e for e in last if e.position >= 1 - config.test_share), config.max_test)
        taken = {entry.position for entry in test}
    else:
        test = _capped(_in_order(own_test.entries), config.max_test)
        taken = {entry.position for entry in own_test.entries}
        dropped["with a prompt of the test split"] += sum(e.position in taken for e in entries)
    select = _capped(
        (e for e in entries if e.position < config.select_share and e.position not in taken),
        config.max_select,
    )
    taken |= {entry.position for entry in select}
    train = [entry for entry in entries if entry.position not in taken]
    return Split(train, main), Split(select, main), Split(test, own_test or main)


def _in_order(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (entry.position, entry.id))


def _capped(entries: Iterable[Entry], cap: int) -> list[Entry]:
    """Whole prompts, up to the one that reaches the cap."""
    taken: list[Entry] = []
    for _, group in groupby(entries, key=lambda entry: entry.position):
        if len(taken) >= cap:
            break
        taken += group
    return taken
