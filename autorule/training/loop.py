"""Run a trainer: log it, stop every rank at one step, leave a checkpoint that a rerun can trust,
and save a model that stands alone.
"""

import copy
import math
import re
import shutil
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, is_peft_model
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from transformers.integrations import TensorBoardCallback, get_reporting_integration_callbacks

from autorule.core import migrations
from autorule.core.errors import AutoRuleError
from autorule.core.files import append_jsonl, read_versioned, recover_jsonl, write_json, write_jsonl
from autorule.core.hardware import reusing_memory
from autorule.core.logs import logger, progress_bar
from autorule.core.models import (
    Pretrained,
    gibibytes,
    is_multimodal,
    merge_adapter,
    outside_sharding,
)
from autorule.core.run import FORMAT, WHOLE_CHECKPOINT, StageFolder
from autorule.llm.dry_run import Step
from autorule.training.memory import MemoryEstimate


class Stats(NamedTuple):
    """What a training stage will do, or has done. A count that does not apply is None."""

    steps: int | None = None
    rows: int | None = None
    prompts: int | None = None
    cut: int | None = None
    dropped: int | None = None
    responses: int | None = None
    judge_tokens: int | None = None
    unscored: int | None = None
    imputed: int | None = None  # Scored, with a few verdicts missing.
    missing_verdicts: int | None = None
    shortened_for_judge: int | None = None


class Plan(NamedTuple):
    stats: Stats
    load: MemoryEstimate | None = None  # None where no trainer runs.
    calls: Step | None = None  # To a served judge.


class Checkpoints(TrainerCallback):
    """The stock trainer can save only at a step's end.

    So a step that must not count is run to its end and then undone: its gradients are dropped,
    and the step number, the schedule and the random state are put back before the save.
    """

    def __init__(self, folder: StageFolder) -> None:
        self._folder = folder
        self.resume_from = folder.last_checkpoint
        marker = self.resume_from and self.resume_from / WHOLE_CHECKPOINT
        saved = marker and migrations.checkpoint(read_versioned(marker, FORMAT))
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


class _Reporter(TrainerCallback):
    """Stands in for the stock progress callback, which prints its logs to stdout."""

    def __init__(self, folder: StageFolder, headline: str) -> None:
        self._folder, self._headline = folder, headline

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        log = self._folder.metrics_log
        # Steps after the checkpoint that a run resumes from are about to be taken again.
        write_jsonl(log, [row for row in recover_jsonl(log) if row["step"] <= state.global_step])
        self._bar = progress_bar(self._folder.path.name, state.max_steps, initial=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update(state.global_step - self._bar.n)

    def on_log(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        if "train_runtime" in details["logs"]:  # A summary of this attempt, not of the stage.
            return
        logs = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in details["logs"].items()
        }
        append_jsonl(self._folder.metrics_log, {"step": state.global_step, **logs})
        if logs.get(self._headline) is not None:
            self._bar.set_postfix({self._headline: logs[self._headline]})

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()


def fit(
    trainer: Any,
    folder: StageFolder,
    headline: str,
    source: Pretrained,
    load_base: Callable[[str], Any],
    checkpoints: Checkpoints | None = None,
) -> None:
    """Train, then write `model/`. `load_base` gives `source` as it starts, in a given dtype."""
    checkpoints = checkpoints or Checkpoints(folder)
    trainer.add_callback(checkpoints)
    if has_towers := is_multimodal(source.config()):
        _freeze_towers(trainer.model)
    # Loggers go last, so that they get what our callbacks add to the log.
    for reporter in get_reporting_integration_callbacks(trainer.args.report_to):
        trainer.add_callback(callback := trainer.pop_callback(reporter))
        if isinstance(callback, TensorBoardCallback):  # By default, among the checkpoints.
            callback.logging_dir = callback.logging_dir or str(folder.tensorboard)
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    if trainer.is_world_process_zero():
        trainer.add_callback(_Reporter(folder, headline))
    precision = "bfloat16" if trainer.args.bf16 else "float16" if trainer.args.fp16 else "float32"
    logger.info(f"Device: {trainer.args.world_size} x {trainer.args.device.type}, in {precision}.")
    if checkpoint := checkpoints.resume_from:
        logger.info(f"Resuming from {checkpoint}.")
    if trainer.is_fsdp_enabled:
        _name_the_layers(trainer.accelerator.state.fsdp_plugin, trainer.model)
    with checkpoints.watching(), reusing_memory(trainer.args.device.type):
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    trainer.accelerator.wait_for_everyone()
    if checkpoints.failure:
        folder.stop_request.unlink(missing_ok=True)
        step = trainer.state.global_step
        saved_state = f"Step {step} is saved" if step else "No step was taken"
        raise AutoRuleError(f"{checkpoints.failure}\n{saved_state}, and the same command resumes.")

    if trainer.args.device.type == "cuda":
        logger.info(f"Peak GPU memory: {gibibytes(torch.cuda.max_memory_reserved())}.")
        torch.cuda.reset_peak_memory_stats()
    if trainer.is_fsdp_enabled:  # Checkpoints may be sharded, but then the trainer saves no model.
        _save_whole_from_now(trainer.accelerator.state.fsdp_plugin)
    trained = trainer.accelerator.unwrap_model(trainer.model)
    trained.config.use_cache = True  # The trainer turns it off, which would slow down inference.
    saved = folder.adapter if is_peft_model(trained) else folder.model
    trainer.save_model(str(saved))
    if trainer.is_world_process_zero():
        (saved / "training_args.bin").unlink(missing_ok=True)  # A pickle, and nothing needs it.
        if saved == folder.adapter:
            with outside_sharding():
                _merge(load_base("float32"), trained, folder.adapter, folder.model)
            trainer.processing_class.save_pretrained(folder.model)
        if has_towers:
            source.copy_processor(folder.model)
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.free_memory()


def _freeze_towers(model: Any) -> None:
    """Text never reaches them, and DDP would wait for their gradients."""
    for name, weight in model.named_parameters():
        if re.search(r"vision|visual|audio|multi_modal_projector", name):
            weight.requires_grad_(False)


def _name_the_layers(fsdp_plugin: Any, model: Any) -> None:
    """An encoder lists its embeddings among them, which accelerate would then shard twice."""
    embedding = model.get_input_embeddings()
    holders = {type(each).__name__ for each in model.modules() if embedding in each.modules()}
    layers = {type(each).__name__ for each in model.modules()} & {*(model._no_split_modules or ())}
    if layers & holders and not fsdp_plugin.transformer_cls_names_to_wrap:
        fsdp_plugin.transformer_cls_names_to_wrap = sorted(layers - holders)


def _save_whole_from_now(fsdp_plugin: Any) -> None:
    fsdp_plugin.state_dict_config = fsdp_plugin.optim_state_dict_config = None
    fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")


def _merge(base: Any, trained: Any, adapter: Path, target: Path) -> None:
    """Into a fresh fp32 copy: the trained one may be sharded, and bf16 would blur the adapter."""
    base.config.get_text_config().pad_token_id = trained.config.get_text_config().pad_token_id
    merged = merge_adapter(base, adapter)
    shutil.rmtree(target, ignore_errors=True)
    merged.save_pretrained(target)
