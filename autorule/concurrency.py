"""Run blocking calls side by side."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def as_they_finish(
    call: Callable[[T], R], items: Sequence[T], workers: int
) -> Iterator[tuple[int, R]]:
    """Yield each item's index and result. An exception stops the calls that have not begun.

    The threads are daemons, unlike an executor's, so Ctrl-C need not wait for a slow server. A
    worker begins its next call only once its last result has been taken, and so saved.
    """
    waiting = iter(enumerate(items))
    finished: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()
    jobs: queue.SimpleQueue[tuple[int, T] | None] = queue.SimpleQueue()

    def work() -> None:
        while job := jobs.get():
            try:
                finished.put((job[0], call(job[1]), None))
            except BaseException as error:
                finished.put((job[0], None, error))

    workers = min(workers, len(items))
    for _ in range(workers):
        jobs.put(next(waiting))
        threading.Thread(target=work, daemon=True).start()
    try:
        for _ in items:
            index, result, error = finished.get()
            if error:
                raise error
            yield index, result
            jobs.put(next(waiting, None))
    finally:
        for _ in range(workers):
            jobs.put(None)
