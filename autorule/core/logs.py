"""Messages and progress bars, on stderr and from the main process alone."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_main_process() -> bool:
    return int(os.environ.get("RANK", "0")) == 0


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def printable(text: str) -> str:
    """Keep escape sequences in users' and models' text from steering the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def say(message: str) -> None:
    if is_main_process():
        tqdm.write(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    say(f"Warning: {message}")


def progress_bar(label: str, total: int | None, items: Iterable[Any] | None = None) -> Any:
    hidden = total == 0 or not is_main_process()
    pause = 0.1 if sys.stderr.isatty() else 10  # A log file keeps every redrawing.
    return tqdm(items, label, total, disable=hidden, mininterval=pause, miniters=0, smoothing=0)


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    yield from progress_bar(label, total, items)
