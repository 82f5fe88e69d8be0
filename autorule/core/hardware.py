"""Where the work runs: the device and dtype, the processes of `accelerate launch`, and ports.

torch is imported on first use, to keep light commands quick.
"""

import ctypes
import os
import platform
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from autorule.core import resources
from autorule.core.errors import UsageError, first_line
from autorule.core.files import read_json
from autorule.core.logs import process_count

Device = Literal["cuda", "mps", "cpu"]
Dtype = Literal["bfloat16", "float32"]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # From glibc's malloc.h.
_MALLOC_KEEPING = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
# Where glibc's own tuning ends up, once large blocks have been freed.
_MALLOC_USUAL = {_M_TRIM_THRESHOLD: 2**26, _M_MMAP_THRESHOLD: 2**25, _M_MMAP_MAX: 2**16}

DEFAULT_PORT = 29500
_KINDS = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED")


@dataclass(frozen=True)
class Hardware:
    device: Device
    dtype: Dtype
    int8: bool = False  # For the linear layers of a model that is not trained.

    @property
    def torch_device(self) -> str:
        """This process's own GPU, where a launcher started one process for each."""
        return f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if self.device == "cuda" else self.device

    def with_int8(self, wanted: bool) -> "Hardware":
        """A GPU has no use for it, so one config can serve both."""
        return replace(self, int8=wanted and self.device == "cpu" and _has_int8_kernels())

    def __str__(self) -> str:
        return f"{self.device} in {'int8' if self.int8 else self.dtype}"


# Detection imports torch, so code that may use only an endpoint is handed the means to do it.
Detect = Callable[[], Hardware]


def detect(device: str = "auto", dtype: str = "auto") -> Hardware:
    import torch

    present: dict[Device, bool] = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    usable = [name for name, found in present.items() if found and device in ("auto", name)]
    if not usable:
        raise UsageError(f"device is {device}, but torch finds none here. Use --set device=auto.")
    bfloat16 = _has_native_bfloat16(usable[0]) if dtype == "auto" else dtype == "bfloat16"
    return Hardware(usable[0], "bfloat16" if bfloat16 else "float32")


def planned(device: str, dtype: str, gpu_gibibytes: float | None) -> tuple[Hardware, float | None]:
    """With a GPU's memory in bytes. A size plans for such a GPU, though this machine has none."""
    import torch

    if gpu_gibibytes:
        on_gpu = Hardware("cuda", "float32" if dtype == "float32" else "bfloat16")
        return on_gpu, gpu_gibibytes * 2**30
    found = detect(device, dtype)
    return found, torch.cuda.get_device_properties(
        0
    ).total_memory if found.device == "cuda" else None


def keep_to_one_gpu() -> None:
    """TRL refuses a lone process that sees several GPUs. Call this before torch starts CUDA."""
    if "WORLD_SIZE" not in os.environ:
        first, *_ = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = first


@contextmanager
def reusing_memory(device: str) -> Iterator[None]:
    """Keep freed tensors' memory for the next step, as torch itself does on a GPU.

    glibc hands large blocks back to the kernel, and must fault them in again. Keeping them makes
    the quickstart's GRPO steps about 1.5 times as fast. It can double the peak, so a user's own
    settings for malloc come first.
    """
    is_tuned = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    if device != "cpu" or is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in _MALLOC_KEEPING.items():
        libc.mallopt(*option)
    try:
        yield
    finally:
        for option in _MALLOC_USUAL.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)


def _has_int8_kernels() -> bool:
    import torch

    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _has_native_bfloat16(device: Device) -> bool:
    import torch

    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Emulated bf16 can be over 100 times slower than fp32, and the libraries default to it.
    # oneDNN's own test also passes on plain AVX-512, which emulates, so ask for the instructions.
    return device == "cpu" and torch.cpu._is_avx512_bf16_supported()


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


def require_free(host: str, port: int, setting: str) -> None:
    """Or whatever holds it would answer the health check, in place of the new server."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host}:{port}: {error.strerror}. "
            f"Stop what holds it, or change {setting}."
        ) from None
