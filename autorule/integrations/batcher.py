"""Let many threads share one reward: calls that arrive together are scored as one batch."""

import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from autorule.core.conversation import Response
from autorule.core.errors import RequestError, UsageError
from autorule.reward.reward import RuleReward

Row = dict[str, Any]
_Job = tuple[Sequence[Response], Future[list[Row]]]

_BATCH_RESPONSES = 256


class Batcher:
    def __init__(self, reward: RuleReward) -> None:
        self.reward = reward
        reward.form.measure([Response((), "")])  # What it must refuse, it refuses now.
        reward.warn_of_idle_keys()
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, responses: Sequence[Response]) -> Future[list[Row]]:
        """`autorule score`'s rows, each with its `reward`, or a `RequestError` if one has none."""
        future: Future[list[Row]] = Future()
        self._jobs.put((responses, future))
        return future

    def _work(self) -> None:
        while True:
            jobs = [self._jobs.get()]
            size = len(jobs[0][0])
            while size < _BATCH_RESPONSES and not self._jobs.empty():
                jobs.append(self._jobs.get())
                size += len(jobs[-1][0])
            self._settle([job for job in jobs if job[1].set_running_or_notify_cancel()])

    def _settle(self, jobs: list[_Job]) -> None:
        try:
            scores = self.reward.evaluate([each for responses, _ in jobs for each in responses])
        except Exception as error:  # Whatever it is, the callers must hear of it.
            for job in jobs:
                if isinstance(error, UsageError) and len(jobs) > 1:  # One caller's input.
                    self._settle([job])
                else:
                    job[1].set_exception(error)
            return
        rows = iter(zip(scores.rows(), scores.rewards(), strict=True))
        for responses, future in jobs:
            own = [{**row, "reward": reward} for row, reward in (next(rows) for _ in responses)]
            if any(row["reward"] is None for row in own):
                future.set_exception(RequestError(f"A reply could not be scored: {scores.failure}"))
            else:
                future.set_result(own)
