"""Stop every rank at one step, and leave a checkpoint that a rerun can trust."""

import copy
import shutil
import signal
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import TrainerCallback

from autorule.core.files import read_versioned, write_json
from autorule.core.run import FORMAT, WHOLE_CHECKPOINT, StageFolder


class Checkpoints(TrainerCallback):
    """The stock trainer can save only at a step's end.

    So a step that must not count is run to its end and then undone: its gradients are dropped,
    and the step number, the schedule and the random state are put back before the save.
    """

    def __init__(self, folder: StageFolder) -> None:
        self._folder = folder
        self.resume_from = folder.last_checkpoint
        saved = self.resume_from and read_versioned(self.resume_from / WHOLE_CHECKPOINT, FORMAT)
        self.counts: Counter[str] = Counter(saved["counts"] if saved else {})
        self.recheck: dict[str, Any] = saved.get("recheck", {}) if saved else {}
        self.stopped_by: str | None = saved.get("stopped_by") if saved else None  # A setting.
        self._was_finished = bool(saved and saved["finished"])
        self._got_sigterm = False
        self.failure: str | None = None  # Why training stopped short, on every rank alike.
        self.is_undoing = False

    @property
    def asked_to_stop(self) -> str:
        """By what, as this rank sees it. Empty if by nothing."""
        if self._got_sigterm:
            return "Stopped by SIGTERM."
        return f"Stopped by {file}." if (file := self._folder.stop_request).exists() else ""

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(register_optimizer_step_pre_hook(self._drop_gradients).remove)
            if threading.current_thread() is threading.main_thread():
                before = signal.signal(
                    signal.SIGTERM, lambda *_: setattr(self, "_got_sigterm", True)
                )
                undo.callback(signal.signal, signal.SIGTERM, before)
            yield

    def _drop_gradients(self, optimizer: Any, *_: Any) -> None:
        """A hook of torch's, since DeepSpeed steps before any callback of the trainer's can act."""
        if self.is_undoing:
            optimizer.zero_grad(set_to_none=True)

    def abandon_step(self, failure: str | None) -> None:
        """To be called on every rank."""
        self.failure, self.is_undoing = failure, True

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_step = state.global_step
        self._note_random_state(args)
        if state.is_world_process_zero:
            for checkpoint in self._folder.checkpoints.glob("checkpoint-*"):
                if not (checkpoint / WHOLE_CHECKPOINT).exists():
                    shutil.rmtree(checkpoint)

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._optimizer = parts["optimizer"]
        self._rates = [group["lr"] for group in self._optimizer.param_groups]
        self._schedule = copy.deepcopy(parts["lr_scheduler"].state_dict())
        self._epoch = state.epoch
        self._note_random_state(args)
        # Resumed from its last step, the trainer would take one more.
        if self._was_finished or state.global_step >= state.max_steps:
            self.abandon_step(None)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self.is_undoing:
            self._undo(state, parts["lr_scheduler"])
            control.should_log = False
        elif (
            stop := max(gather_object([self.asked_to_stop]))
        ) and not control.should_training_stop:
            self.failure = stop
        else:
            self._note_random_state(args)
            return
        control.should_evaluate, control.should_training_stop = False, True
        control.should_save = state.global_step > self._saved_step

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A step that stops skips its samples, so they must not change the later steps' draws."""
        self._restore_random_state()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save &= state.global_step > self._saved_step

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        PartialState().wait_for_everyone()  # Each rank writes files of its own.
        self._saved_step = state.global_step
        if state.is_world_process_zero:
            finished = control.should_training_stop and not self.failure
            marker = self._folder.checkpoints / f"checkpoint-{state.global_step}" / WHOLE_CHECKPOINT
            progress = {"finished": finished, "counts": self.counts, "recheck": self.recheck}
            write_json(marker, {"format": FORMAT, **progress, "stopped_by": self.stopped_by})

    def _undo(self, state: Any, scheduler: Any) -> None:
        state.global_step, state.epoch = state.global_step - 1, self._epoch
        scheduler.load_state_dict(self._schedule)
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate
        self._restore_random_state()

    def _note_random_state(self, args: Any) -> None:
        self._random = torch.get_rng_state()
        self._gpu_random = torch.cuda.get_rng_state() if args.device.type == "cuda" else None

    def _restore_random_state(self) -> None:
        torch.set_rng_state(self._random)
        if self._gpu_random is not None:
            torch.cuda.set_rng_state(self._gpu_random)
