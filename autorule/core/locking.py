"""Keep two commands out of one folder, without being stopped by one that died."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from autorule.core.errors import UsageError
from autorule.core.files import safe_name
from autorule.core.logs import logger

_HEARTBEAT_SECONDS = 2
_PATIENCE_SECONDS = 20
_SURELY_DEAD_SECONDS = 600


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """A file lock for this host, which dies with its holder, and a heartbeat for other hosts.

    One file lock for all would not do: a network file system can keep a dead host's for good.
    """
    host = safe_name(socket.gethostname())
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / f".lock-{host}").acquire(blocking=False)
    except Timeout:
        raise _busy(folder, host) from None
    with held, _heartbeat(folder / f".alive-{host}") as own:
        # After our own has begun, so that two hosts that start together cannot both go on.
        for other in set(folder.glob(".alive-*")) - {own}:
            if _is_beating(other):
                raise _busy(folder, other.name.removeprefix(".alive-"))
            other.unlink(missing_ok=True)
        yield


@contextmanager
def _heartbeat(file: Path) -> Iterator[Path]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(file)

    file.touch()
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield file
    finally:
        done.set()
        file.unlink(missing_ok=True)


def _is_beating(file: Path) -> bool:
    """Watched for a change, since two hosts' clocks need not agree."""

    def last_beat() -> float:
        with file.open() as opened:  # Opening makes NFS fetch the time afresh.
            return os.fstat(opened.fileno()).st_mtime

    with suppress(FileNotFoundError):
        if time.time() - (first := last_beat()) < _SURELY_DEAD_SECONDS:
            logger.info(f"Another host was writing to {file.parent}. Checking that it has stopped.")
            for _ in range(_PATIENCE_SECONDS):
                time.sleep(1)
                if last_beat() != first:
                    return True
    return False


def _busy(folder: Path, host: str) -> UsageError:
    return UsageError(
        f"Another command is writing to {folder}, on {host}. Wait for it, or choose another --out."
    )
