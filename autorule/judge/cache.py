"""Verdicts kept in SQLite, shared by the ranks of one node. Any fault here only costs time."""

import getpass
import os
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from autorule.core.config import JudgeConfig
from autorule.core.errors import first_line
from autorule.core.logs import logger
from autorule.llm import dry_run

FILE_NAME = "verdicts-v1.sqlite"  # A new format takes a new name, so releases can share a node.

_BUSY_SECONDS = 10
_KEYS_A_QUERY = 500
_COLUMNS = {
    "verdicts": "probability REAL NOT NULL, shortened INTEGER NOT NULL",
    "reasons": "reason TEXT NOT NULL",
}

# The probability, or a served reward model's score, and whether the conversation was shortened.
Entry = tuple[float, bool]


class VerdictCache:
    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._warned = False

    @staticmethod
    def of(settings: JudgeConfig) -> "VerdictCache | None":
        kind = UnwrittenCache if dry_run.current() else VerdictCache
        return kind(settings.cache_dir) if settings.cache else None

    def read(self, keys: Sequence[str]) -> dict[str, Entry]:
        return {key: (value, bool(cut)) for key, value, cut in self._select("verdicts", keys)}

    def write(self, entries: Mapping[str, Entry]) -> None:
        self._insert("verdicts", [(key, *entry) for key, entry in entries.items()])

    def read_reasons(self, keys: Sequence[str]) -> dict[str, str]:
        return dict(self._select("reasons", keys))

    def write_reason(self, key: str, reason: str) -> None:
        self._insert("reasons", [(key, reason)])

    def _select(self, table: str, keys: Sequence[str]) -> list[Any]:
        rows = []
        try:
            with self._transaction(table) as database:
                for start in range(0, len(keys), _KEYS_A_QUERY):
                    part = keys[start : start + _KEYS_A_QUERY]
                    query = f"SELECT * FROM {table} WHERE key IN ({_slots(part)})"
                    rows += database.execute(query, part).fetchall()
        except (sqlite3.Error, OSError) as error:
            self._complain(error)
        return rows

    def _insert(self, table: str, rows: Sequence[tuple[Any, ...]]) -> None:
        if not rows:
            return
        try:
            with self._transaction(table) as database:
                statement = f"INSERT OR REPLACE INTO {table} VALUES ({_slots(rows[0])})"
                database.executemany(statement, rows)
        except (sqlite3.Error, OSError) as error:
            self._complain(error)

    @contextmanager
    def _transaction(self, table: str) -> Iterator[sqlite3.Connection]:
        """A connection for each use, since none may cross a thread or a fork."""
        folder = Path(self._folder).expanduser() if self._folder else _private_temporary_folder()
        folder.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(folder / FILE_NAME, _BUSY_SECONDS)) as database, database:
            # A write for each answer must be cheap. It outlives a kill, if not a power cut.
            database.execute("PRAGMA synchronous = OFF")
            database.execute(
                f"CREATE TABLE IF NOT EXISTS {table} "
                f"(key TEXT PRIMARY KEY, {_COLUMNS[table]}) WITHOUT ROWID"
            )
            yield database

    def _complain(self, error: Exception) -> None:
        if not self._warned:
            logger.warning(
                f"the verdict cache failed ({first_line(error)}), so verdicts may be computed "
                f"again. Delete {FILE_NAME}, or set judge.cache_dir to a local folder."
            )
        self._warned = True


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


def _slots(values: Sequence[Any]) -> str:
    return ",".join("?" * len(values))


def _private_temporary_folder() -> Path:
    """Not the home folder: on a cluster that is a network mount, where SQLite's locks fail."""
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    folder = Path(tempfile.gettempdir()) / f"autorule-{user}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if isinstance(user, int) and folder.lstat().st_uid != user:
        raise PermissionError(f"{folder} belongs to another user")
    return folder
