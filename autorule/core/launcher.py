"""How `accelerate launch` spreads training: read from its config file, or from inside a launch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from autorule.core import resources
from autorule.core.errors import UsageError, first_line
from autorule.core.files import read_json
from autorule.core.logs import process_count

DEFAULT_PORT = 29500
_KINDS = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED")


@dataclass(frozen=True)
class Launcher:
    processes: int = 1
    port: int | None = None  # One that it is about to listen on, on this machine.
    is_fsdp: bool = False
    zero_stage: int | None = None  # None without DeepSpeed.
    offloads_optimizer: bool = False
    offloads_weights: bool = False
    layer_classes: tuple[str, ...] = ()  # Those that FSDP is told to wrap.
    checkpoints_activations: bool = False
    saves_whole_model: bool = True

    @property
    def shards_weights(self) -> bool:
        return self.is_fsdp or self.zero_stage == 3

    def __str__(self) -> str:
        zero = "" if self.zero_stage is None else f" under ZeRO-{self.zero_stage}"
        count = f"{self.processes} process{'es' * (self.processes > 1)}"
        return count + (" under FSDP" if self.is_fsdp else zero)

    @classmethod
    def current(cls) -> Self:
        """accelerate hands its config to each process as variables, named after the keys."""
        keys = {k.lower().removeprefix("accelerate_deepspeed_"): v for k, v in os.environ.items()}
        used = (k for k in ("fsdp", "deepspeed") if _is_on(keys.get(f"accelerate_use_{k}")))
        keys["deepspeed_config_file"] = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "")
        keys["fsdp_transformer_layer_cls_to_wrap"] = keys.get("fsdp_transformer_cls_to_wrap", "")
        return cls._of(next(used, "").upper(), keys, processes=process_count())

    @classmethod
    def read(cls, file: str) -> Self:
        import yaml
        from accelerate.commands.config.config_args import load_config_from_file

        try:
            config = load_config_from_file(str(resources.resolve(file, "pipelines")))
        except (AttributeError, TypeError, ValueError, yaml.YAMLError) as error:
            raise UsageError(
                f"{file} is not a config for accelerate: {first_line(error)}\n"
                "Start from one in pipelines/accelerate, which `autorule init` copies."
            ) from None
        if (kind := config.distributed_type.value) not in _KINDS:
            raise UsageError(f"{file}: cannot plan for {kind}. Use one of {', '.join(_KINDS)}.")
        port = (config.main_process_port or DEFAULT_PORT) if config.num_machines == 1 else None
        keys = config.fsdp_config | config.deepspeed_config
        return cls._of(kind, keys, processes=max(1, config.num_processes), port=port)

    @classmethod
    def _of(cls, kind: str, keys: Mapping[str, Any], **place: Any) -> Self:
        if kind == "FSDP":
            offloads = _is_on(keys.get("fsdp_offload_params"))
            names = str(keys.get("fsdp_transformer_layer_cls_to_wrap") or "")
            return cls(
                **place, is_fsdp=True, offloads_optimizer=offloads, offloads_weights=offloads,
                layer_classes=tuple(names.replace(",", " ").split()),
                checkpoints_activations=_is_on(keys.get("fsdp_activation_checkpointing")),
            )  # fmt: skip
        if kind != "DEEPSPEED":
            return cls(**place)
        if _is_on(file := keys.get("deepspeed_config_file")):
            zero = read_json(Path(str(file))).get("zero_optimization", {})
            keys = {
                "zero_stage": zero.get("stage", 0),
                "offload_optimizer_device": zero.get("offload_optimizer", {}).get("device"),
                "offload_param_device": zero.get("offload_param", {}).get("device"),
                "zero3_save_16bit_model": zero.get("stage3_gather_16bit_weights_on_model_save"),
            }
        stage = int(str(keys.get("zero_stage", 2)).replace("auto", "2"))
        return cls(
            **place, zero_stage=stage,
            offloads_optimizer=_is_on(keys.get("offload_optimizer_device")),
            offloads_weights=_is_on(keys.get("offload_param_device")),
            saves_whole_model=stage < 3 or _is_on(keys.get("zero3_save_16bit_model")),
        )  # fmt: skip


def _is_on(value: Any) -> bool:
    return str(value).lower() not in ("", "none", "false", "no", "0")
