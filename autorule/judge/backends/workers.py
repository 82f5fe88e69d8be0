"""Keep the hardware busy: cores run batches side by side, and a GPU does not wait for text."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from autorule.core.conversation import Response
from autorule.core.models import by_length

Batch = TypeVar("Batch")
Result = TypeVar("Result")

# On a CPU, larger batches fall out of its caches and run slower.
_BATCH_TOKENS = {"cpu": 768, "mps": 8192, "cuda": 32768}
_ROWS_AHEAD = {"mps": 64, "cuda": 64}  # On a CPU, the model has all the cores.
_MIN_ROWS = 4  # For each worker. With fewer, cores would idle while the last row finishes.


def tokenised_ahead(
    tokenise: Callable[[list[Response]], Result], responses: Sequence[Response], device: str
) -> Iterator[tuple[list[int], Result]]:
    """Rows of like lengths, with their tokens. Later ones are made while the model reads these."""
    order = sorted(range(len(responses)), key=lambda at: len(responses[at].text))
    if len(order) <= (size := _ROWS_AHEAD.get(device, len(order))):
        yield from [(order, tokenise([responses[at] for at in order]))] if order else ()
        return
    parts = [order[start : start + size] for start in range(0, len(order), size)]
    with ThreadPoolExecutor(1, "tokenise") as pool:
        made = pool.map(tokenise, ([responses[at] for at in part] for part in parts))
        yield from zip(parts, made, strict=True)


class Workers:
    """A batch for each core: cores that split one operation wait for each other at its end."""

    def __init__(self, model: Any) -> None:
        self._models = [model]

    def count(self, rows: int) -> int:
        """How many should share this much work. Only OpenMP keeps a thread count per thread."""
        if self._models[0].device.type != "cpu" or not torch.backends.openmp.is_available():
            return 1
        cores = torch.get_num_threads()
        even_splits = (n for n in range(1, cores + 1) if cores % n == 0)
        return max((n for n in even_splits if n * _MIN_ROWS <= rows), default=1)

    def deal(self, lengths: Mapping[int, int], max_rows: int, count: int) -> list[list[int]]:
        """Batches of keys. Rows are dealt out like cards, so that workers end together."""
        rows = sorted(lengths.items(), key=lambda row: row[1])
        limit = _BATCH_TOKENS[self._models[0].device.type]
        shares = (dict(rows[worker::count]) for worker in range(count))
        return [batch for share in shares for batch in by_length(share, max_rows, limit)]

    def map(
        self, run: Callable[[Any, Batch], Result], batches: Sequence[Batch], count: int
    ) -> list[Result]:
        """`run` gets a model that no other thread is using."""
        if count == 1:
            return [run(self._models[0], batch) for batch in batches]
        while len(self._models) < count:
            self._models.append(_sharing_weights(self._models[0]))
        idle: SimpleQueue[Any] = SimpleQueue()
        for model in self._models:
            idle.put(model)

        def run_on_idle_model(batch: Batch) -> Result:
            model = idle.get()
            try:
                return run(model, batch)
            finally:
                idle.put(model)

        cores = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(
                count, "judge", torch.set_num_threads, (cores // count,)
            ) as pool:
                return list(pool.map(run_on_idle_model, batches))
        finally:
            torch.set_num_threads(cores)  # Or threads started later would get a worker's share.


def _sharing_weights(model: Any) -> Any:
    """A copy, since some architectures rearrange themselves to suit each input's length."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
