"""The library's logger and progress bars. Only the main process speaks, and only `cli` prints."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

from tqdm import tqdm

from autorule.core.errors import AutoRuleError

T = TypeVar("T")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_main_process() -> bool:
    return int(os.environ.get("RANK", "0")) == 0


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def printable(text: str) -> str:
    """Keep escape sequences in users' and models' text from steering the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def _admit(record: logging.LogRecord) -> bool:
    record.msg = printable(str(record.msg))
    return is_main_process()


logger = logging.getLogger("autorule")
logger.addFilter(_admit)


warn_once = cache(logger.warning)


def progress_bar(label: str, total: int | None, items: Any = None, initial: int = 0) -> Any:
    hidden = total == 0 or not is_main_process() or None  # None shows it on a terminal alone.
    return tqdm(items, label, total, disable=hidden, initial=initial, miniters=0, smoothing=0)


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    yield from progress_bar(label, total, items)


def check_failures(
    reasons: Counter[str], total: int, what: str, fix: str, limit: float = 0.5
) -> None:
    """Warn of a few failures. Above a share of `limit`, what is left would mislead, so stop."""
    if not (failed := reasons.total()):
        return
    summary = f"{failed} of {total} {what}. Most often: {reasons.most_common(1)[0][0]}."
    if failed > limit * total:
        raise AutoRuleError(f"{summary}\nThe work is incomplete. {fix}, and run the command again.")
    logger.warning(summary)
