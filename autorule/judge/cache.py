"""Verdicts kept in SQLite, in the user's cache folder.

Some are paid for, so what cannot be written there goes to a spare file in the temporary folder,
and is taken over later.
"""

import getpass
import os
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from autorule.core import migrations
from autorule.core.config import JudgeConfig
from autorule.core.errors import first_line
from autorule.core.files import digest, user_cache
from autorule.core.logs import logger
from autorule.llm import budget, dry_run

FILE_NAME = "verdicts-v1.sqlite"  # A new format takes a new name, so releases can share a node.
_BUSY_SECONDS = 2
_KEYS_A_QUERY = 500
_COLUMNS = {
    "verdicts": "probability REAL NOT NULL, shortened INTEGER NOT NULL",
    "reasons": "reason TEXT NOT NULL",
    "taken_over": "changed REAL NOT NULL",  # Other cache files, as of this time.
}
_FAULTS = (sqlite3.Error, OSError)

# The probability, or a served reward model's score, and whether the conversation was shortened.
Entry = tuple[float, bool]


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._patience: float = _BUSY_SECONDS  # After a failure there is none, until a write works.

    def select(self, table: str, where: str, values: Sequence[Any]) -> list[Any]:
        if not self.path.exists():
            return []
        with self._connection() as database:
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name=?", [table]).fetchall():
                return []
            return database.execute(f"SELECT * FROM {table} WHERE {where}", values).fetchall()

    def insert(self, table: str, rows: Sequence[Sequence[Any]]) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._connection() as database:
            # A write for each answer must be cheap. It outlives a kill, if not a power cut.
            database.execute("PRAGMA synchronous = OFF")
            database.execute(
                f"CREATE TABLE IF NOT EXISTS {table} "
                f"(key TEXT PRIMARY KEY, {_COLUMNS[table]}) WITHOUT ROWID"
            )
            database.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({_slots(rows[0])})", rows)
        self._patience = _BUSY_SECONDS

    def take_over(self, other: "_File") -> None:
        stamp = str(other.path), other.path.stat().st_mtime
        if self.select("taken_over", "key = ?", stamp[:1]) == [stamp]:
            return
        for table in ("verdicts", "reasons"):
            last = ""
            while rows := other.select(table, "key > ? ORDER BY key LIMIT 100000", [last]):
                self.insert(table, rows)
                last = rows[-1][0]
        self.insert("taken_over", [stamp])

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """One for each use, since none may cross a thread or a fork."""
        try:
            with closing(sqlite3.connect(self.path, self._patience)) as database, database:
                yield database
        except sqlite3.Error:
            self._patience = 0
            raise


class VerdictCache:
    def __init__(self, folder: str | None) -> None:
        self._is_usual = folder is None
        self._main = _File((Path(folder).expanduser() if folder else user_cache()) / FILE_NAME)
        self._budget, self._has_warned = budget.current(), False

    @staticmethod
    def of(settings: JudgeConfig) -> "VerdictCache | None":
        if not settings.cache:
            if settings.url:
                budget.current().note_unsaved("judge.cache is off")
            return None
        return (UnwrittenCache if dry_run.current() else VerdictCache)(settings.cache_dir)

    def read(self, keys: Sequence[str]) -> dict[str, Entry]:
        return {key: (value, bool(cut)) for key, value, cut in self._select("verdicts", keys)}

    def write(self, entries: Mapping[str, Entry]) -> None:
        self._insert("verdicts", [(key, *entry) for key, entry in entries.items()])

    def keys_from(self, prefix: str) -> set[str]:
        """Of the verdicts on one conversation."""
        return {
            row[0] for row in self._rows("verdicts", "key > ? AND key < ?", [prefix, prefix + "~"])
        }

    def read_reasons(self, keys: Sequence[str]) -> dict[str, str]:
        return dict(self._select("reasons", keys))

    def write_reason(self, key: str, reason: str) -> None:
        self._insert("reasons", [(key, reason)])

    def _select(self, table: str, keys: Sequence[str]) -> list[Any]:
        parts = (keys[at : at + _KEYS_A_QUERY] for at in range(0, len(keys), _KEYS_A_QUERY))
        return [
            row for part in parts for row in self._rows(table, f"key IN ({_slots(part)})", part)
        ]

    def _rows(self, table: str, where: str, values: Sequence[str]) -> list[Any]:
        rows = []
        for file in self._files:
            try:
                rows += file.select(table, where, values)
            except _FAULTS as error:
                self._complain(error)
        return rows

    def _insert(self, table: str, rows: Sequence[tuple[Any, ...]]) -> None:
        if not rows:
            return
        for file in self._files[:2]:
            try:
                file.insert(table, rows)
                return
            except _FAULTS as error:
                self._complain(error)
        self._budget.note_unsaved("the verdict cache cannot be written")

    @cached_property
    def _files(self) -> list[_File]:
        """The main one, the spare, and any other that could not be taken over."""
        try:
            folder = _private_temporary_folder()
        except OSError:
            return [self._main]
        spare = _File(folder / f"spare-{digest(str(self._main.path.absolute()))}-{FILE_NAME}")
        earlier = [_File(migrations.temporary_cache(folder))] * self._is_usual
        self._take_over(spare)
        return [self._main, spare, *(each for each in earlier if not self._take_over(each))]

    def _take_over(self, other: _File) -> bool:
        with suppress(*_FAULTS):
            if other.path.exists():
                self._main.take_over(other)
            return True
        return False

    def _complain(self, error: Exception) -> None:
        if not self._has_warned:
            logger.warning(
                f"the verdict cache failed ({first_line(error)}), so new verdicts are kept in the "
                f"temporary folder. Check {self._main.path}, or set judge.cache_dir."
            )
        self._has_warned = True


class UnwrittenCache(VerdictCache):
    """For a dry run: it reads the real cache, and only remembers what it is given."""

    def __init__(self, folder: str | None) -> None:
        super().__init__(folder)
        estimate = dry_run.current()
        assert estimate
        self._unsaved = estimate.unsaved
        self.found: set[Any] = set()  # The real values that were read.

    def _select(self, table: str, keys: Sequence[str]) -> list[Any]:
        rows, unsaved = super()._select(table, keys), self._unsaved[table]
        self.found |= {row[1] for row in rows}
        return rows + [unsaved[key] for key in keys if key in unsaved]

    def _insert(self, table: str, rows: Sequence[tuple[Any, ...]]) -> None:
        self._unsaved[table] |= {row[0]: row for row in rows}

    def _take_over(self, other: _File) -> bool:
        return False


def _slots(values: Sequence[Any]) -> str:
    return ",".join("?" * len(values))


def _private_temporary_folder() -> Path:
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    folder = Path(tempfile.gettempdir()) / f"autorule-{user}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if isinstance(user, int) and folder.lstat().st_uid != user:
        raise PermissionError(f"{folder} belongs to another user")
    return folder
