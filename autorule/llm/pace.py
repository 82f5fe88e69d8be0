"""Keep within a provider's rate limit: wait it out, slow down, and speed up again."""

import math
import threading
import time

_PATIENCE = 150  # Seconds of nothing but refusals. A limit by the minute has then reset twice.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 20
_SHORTEST_GAP, _LONGEST_GAP, _RECOVERY = 0.02, 5, 0.9


class Pace:
    """Shared by an endpoint's calls, since the limit is too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next = self._slowed_at = -math.inf
        self._refused_since = math.inf
        self._gap, self._pause = 0.0, _FIRST_PAUSE

    def wait(self) -> float:
        """Until a call may start. Returns the seconds that took."""
        waited = 0.0
        while True:
            with self._lock:
                if (pause := self._next - (now := time.monotonic())) <= 0:
                    self._next = now + self._gap
                    return waited
            time.sleep(pause)
            waited += pause

    def answered(self) -> None:
        with self._lock:
            self._gap *= _RECOVERY if self._gap > _SHORTEST_GAP else 0
            self._refused_since, self._pause = math.inf, _FIRST_PAUSE

    def refused(self, started: float, retry_after: float) -> bool:
        """For a call that began at `started`. False once waiting has stopped being of use."""
        with self._lock:
            now = time.monotonic()
            self._refused_since = min(self._refused_since, now)
            if now - self._refused_since > _PATIENCE:
                return False
            if started >= self._slowed_at:  # Calls that were already in flight say nothing new.
                self._slowed_at, self._next = now, now + (0 if retry_after > 0 else self._pause)
                self._gap = min(max(2 * self._gap, _SHORTEST_GAP), _LONGEST_GAP)
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._next = max(self._next, now + retry_after)
            return True
