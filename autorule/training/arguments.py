"""Turn a stage's settings into TRL's and peft's own configs, and check them before a GPU is paid
for.
"""

import dataclasses
import math
from typing import Any

import peft
from transformers import integrations

from autorule.core.config import Config, TrainingConfig
from autorule.core.errors import UsageError, first_line
from autorule.core.hardware import Detect, Launcher
from autorule.core.logs import process_count
from autorule.core.run import StageFolder
from autorule.core.schema import suggestion

_SET_ELSEWHERE = {
    "output_dir": "Use --out.",
    "use_cpu": "Set `device`.",
    "max_length": "Set sft.max_tokens or reward_model.max_tokens.",
    "model_init_kwargs": "Set `dtype`, or the model's `revision`.",
    "resume_from_checkpoint": "Run the same command again, and it resumes.",
}
# These change what is logged or saved along the way, and never the weights.
_BOOKKEEPING = ("report_to", "run_name", "disable_tqdm", "log_", "logging_", "save_", "ddp_timeout")
_DEFAULT_MICRO_BATCH = 8


def trainer_arguments(
    kind: Any, config: Config, folder: StageFolder, planned: Launcher | None = None, **defaults: Any
) -> Any:
    """An instance of `kind`, fitted to the hardware. Building it checks the user's keys.

    It also resets accelerate's global state, which holds the last trainer's wrapping policy and
    batch sizes. So a stage builds a new one just before it loads its model.

    With `planned`, it is for a dry run: this process stands in for all of that launcher's.
    """
    stage, hardware, launcher = folder.path.name, config.hardware(), planned or Launcher.current()
    settings: TrainingConfig = getattr(config, stage)
    chosen = settings.trainer
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    for key, value in chosen.items():
        _check(f"{stage}.trainer", key, value, fields)

    if not launcher.saves_whole_model:
        raise UsageError(
            "Under this ZeRO-3 config, the trained model would not be saved. Set "
            "zero3_save_16bit_model: true, or stage3_gather_16bit_weights_on_model_save in "
            "DeepSpeed's own file."
        )

    on_gpu = hardware.device == "cuda"
    # transformers 5.23 renamed this option.
    renamed = "activation_checkpointing" in fields and "gradient_checkpointing" not in chosen
    fitted: dict[str, Any] = {
        "output_dir": str(folder.checkpoints),
        "seed": config.seed,
        "use_cpu": hardware.device == "cpu",
        "bf16": hardware.dtype == "bfloat16" and not chosen.get("fp16"),
        "activation_checkpointing" if renamed else "gradient_checkpointing": (
            on_gpu and not launcher.checkpoints_activations
        ),
        "dataloader_pin_memory": on_gpu,
        "logging_steps": 1,
        "save_steps": 100,
        "save_total_limit": 2,
        "report_to": "none",
    }
    if not on_gpu:
        fitted["pad_to_multiple_of"] = None  # TRL pads to 128 tokens, which only helps a GPU.
    if launcher.is_fsdp:  # Or each GPU would hold whole gradients between micro-batches.
        fitted["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    values = {**fitted, **defaults, **chosen, "ddp_timeout": _launch_timeout(config)}
    values |= _per_rank_batch(stage, settings, launcher.processes)
    values["per_device_train_batch_size"] *= max(1, launcher.processes // process_count())
    if values["save_total_limit"] == 1:  # The trainer deletes the old one before the new is whole.
        values["save_total_limit"] = 2
    try:
        args = kind(**values)
        _require_loggers(args.report_to)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{stage}.trainer: {first_line(error)}") from None
    return args


def _launch_timeout(config: Config) -> int:
    """A launch has one process group, which the first stage opens for them all."""
    named = [each.trainer.get("ddp_timeout") for each in (config.sft, config.rm, config.grpo)]
    # Ranks that have finished judging wait for the others inside a collective call.
    usual = 1800 + 4 * config.judge.total_seconds
    return int(max((each for each in named if isinstance(each, int | float)), default=usual))


def _require_loggers(names: list[str]) -> None:
    installed = integrations.get_available_reporting_integrations() if names else []
    callbacks = integrations.get_reporting_integration_callbacks(names)
    for name, callback in zip(names, callbacks, strict=True):
        if name not in installed and callback.__module__.startswith("transformers."):
            raise ValueError(
                f"report_to names {name}, which is not installed. Install it, or leave it out."
            )


def micro_batch(settings: TrainingConfig, processes: int) -> int:
    return _per_rank_batch("", settings, processes)["per_device_train_batch_size"]


def recomputes_activations(settings: TrainingConfig, on_gpu: bool) -> bool:
    chosen = settings.trainer
    return chosen.get("gradient_checkpointing", chosen.get("activation_checkpointing", on_gpu))


def _per_rank_batch(stage: str, settings: TrainingConfig, processes: int) -> dict[str, int]:
    """From a global batch: the largest micro-batch that divides it, and the steps to accumulate."""
    largest = settings.trainer.get("per_device_train_batch_size", _DEFAULT_MICRO_BATCH)
    if not isinstance(largest, int) or largest < 1:
        raise UsageError(f"{stage}.trainer.per_device_train_batch_size must be 1 or more.")
    if (total := settings.batch_size) is None:
        return {"per_device_train_batch_size": largest}
    if "gradient_accumulation_steps" in settings.trainer:
        raise UsageError(
            f"{stage}.batch_size decides gradient_accumulation_steps. Set only one of them "
            f"(--set {stage}.batch_size=null removes the first)."
        )
    if total % processes:
        raise UsageError(
            f"{stage}.batch_size ({total}) is not divisible among {processes} processes. "
            f"Try {math.ceil(total / processes) * processes}."
        )
    micro = max(size for size in range(1, largest + 1) if total // processes % size == 0)
    return {
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": total // processes // micro,
    }


def total_steps(args: Any, steps_an_epoch: float) -> int:
    if args.max_steps > 0:
        return args.max_steps
    return math.ceil(args.num_train_epochs * math.ceil(steps_an_epoch))


def steps_for(args: Any, rows: int) -> int:
    batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    return total_steps(args, rows / batch)


def saves_on_disk(args: Any, steps: int) -> int:
    """A new checkpoint is written before the oldest is deleted."""
    if args.save_strategy == "no":
        return 0
    every = args.save_steps if args.save_steps >= 1 else args.save_steps * steps
    saves = math.ceil(steps / every if args.save_strategy == "steps" else args.num_train_epochs)
    return min(saves, (args.save_total_limit or saves) + 1)


def _check(section: str, key: str, value: Any, fields: dict[str, dataclasses.Field[Any]]) -> None:
    if key in _SET_ELSEWHERE:
        raise UsageError(f"{section}.{key} is set by AutoRule. {_SET_ELSEWHERE[key]}")
    if key not in fields:
        raise UsageError(f"{section}: unknown key {key!r}. {suggestion(key, list(fields))}")
    default = fields[key].default
    takes_numbers = isinstance(default, int | float) and "str" not in str(fields[key].type)
    if takes_numbers and isinstance(value, str | list | dict):
        raise UsageError(f"{section}.{key} takes a value like {default!r}, not {value!r}.")


def lora_config(settings: TrainingConfig, task_type: str, shape: Any, **options: Any) -> Any:
    """`shape` is the model's config."""
    if settings.lora is None:
        return None
    targets = settings.lora.target_modules
    depth = shape.get_text_config().num_hidden_layers
    if frozen := range(depth - (settings.lora.last_layers or depth)):
        # peft's `layers_to_transform` does not go with "all-linear".
        options["exclude_modules"] = rf"\D*\.({'|'.join(map(str, frozen))})\..*"
    return peft.LoraConfig(
        task_type=task_type,  # Without it, a reward model's head is not saved.
        r=settings.lora.rank,
        lora_alpha=settings.lora.alpha,
        target_modules=targets if isinstance(targets, str) else list(targets),
        **options,
    )


def weights_dtype(settings: TrainingConfig, hardware: Detect) -> str:
    """Weights that train stay in fp32: bf16 would round a 5e-7 step away. Frozen ones need not."""
    return hardware().dtype if settings.lora else "float32"


def outcome_settings(settings: TrainingConfig) -> dict[str, Any]:
    trainer = {k: v for k, v in settings.trainer.items() if not k.startswith(_BOOKKEEPING)}
    lora = settings.lora and settings.lora.model_dump(include={"rank"}) | settings.lora.changed()
    # A model counts by its identity, which the fingerprint holds apart, and not by its name.
    free: tuple[str, ...] = ("enabled", "base", "rollout_url", "outage_seconds")
    if getattr(settings, "rollouts", None) == "transformers":  # As `auto`, it is in no fingerprint.
        free += ("rollouts",)
    return {**settings.changed(*free), "lora": lora, "trainer": trainer}
