"""Watch GRPO's log: add the judge's share of the time, and warn of gaming."""

import time
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from autorule.console import warn
from autorule.files import append_jsonl, recover_jsonl, write_jsonl
from autorule.reward import Reward
from autorule.training import gaming


class Watcher(TrainerCallback):
    def __init__(self, reward: Reward, warnings: Path) -> None:
        self._reward, self._file = reward, warnings
        self._seconds = self._judging = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            kept = [row for row in recover_jsonl(self._file) if row["step"] <= state.global_step]
            write_jsonl(self._file, kept)
            self._warned = {row["kind"] for row in kept}

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began = time.perf_counter(), self._reward.judge_seconds

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._seconds += time.perf_counter() - self._began[0]
        self._judging += self._reward.judge_seconds - self._began[1]

    def on_log(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        if "loss" not in (logs := details["logs"]):
            return
        # Every rank waits for the slowest judge.
        logs["judge/time_share"] = max(gather_object([self._judging / self._seconds]))
        self._seconds = self._judging = 0.0
        if state.is_world_process_zero:
            for kind, message in gaming.findings(state.log_history, self._reward.rules).items():
                if kind not in self._warned:
                    self._warned.add(kind)
                    warn(f"at step {state.global_step}: {message}")
                    row = {"step": state.global_step, "kind": kind, "message": message}
                    append_jsonl(self._file, row)
