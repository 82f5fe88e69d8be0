"""Estimate what a training stage needs of each GPU and of the disk, from sizes alone.

`docs/results.md` compares the estimates with measured peaks.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from autorule.core.config import TrainingConfig
from autorule.core.hardware import Hardware, Launcher
from autorule.core.models import BYTES, GIB, Shape
from autorule.training import arguments

_FP32, _ADAM = 4, 8  # Bytes a parameter.
_LOGITS_TILE = 4096, 32768  # TRL never holds more tokens, or more of the vocabulary, at once.
_CUDA_CONTEXT, _FRAGMENTATION = 1.5 * GIB, 0.08
_SCORED_TOKENS = 16384  # In one batch of the reward model's or the judge's.

Parts = Counter[str]  # Bytes, by role.


class Target(NamedTuple):
    """Where training would run."""

    launcher: Launcher
    hardware: Hardware
    gpu_bytes: float | None


@dataclass(frozen=True)
class BesideThePolicy:
    """What GRPO holds beside the policy."""

    has_reference: bool
    sampled_rows: int  # At once, by the policy itself on each process. 0 with vLLM.
    monitored_rows: int  # At once. The trainer also takes their loss.
    vllm_share: float  # Of each GPU.
    vllm_split: int
    vllm_sleeps: bool
    reward_model: Shape | None
    offloads_reward_model: bool
    judge: Shape | None


@dataclass(frozen=True)
class MemoryEstimate:
    shape: Shape
    settings: TrainingConfig
    tokens: int  # Of the longest row.
    saves: int  # The checkpoints that can be on disk at once.
    is_reward_model: bool = False
    rollout: BesideThePolicy | None = None

    def vllm_bytes(self, target: Target) -> tuple[float, float]:
        """What a colocated vLLM needs, and what it takes."""
        if not (self.rollout and self.rollout.vllm_share):
            return 0, 0
        least = self.shape.bytes_in_vllm(
            self.tokens, target.hardware.dtype, self.rollout.vllm_split
        )
        return least, self.rollout.vllm_share * target.gpu_bytes if target.gpu_bytes else least


def peak(load: MemoryEstimate, target: Target) -> Parts:
    """At the fullest moment of a step."""
    sizes = _Sizes(load, target)
    held, moments = sizes.model_state(), [sizes.backward()]
    if rollout := load.rollout:
        held += sizes.scorers(rollout) + sizes.reference(rollout)
        vllm = _parts({"vLLM": load.vllm_bytes(target)[1]})
        if not rollout.vllm_sleeps:
            held, vllm = held + vllm, Counter()
        moments += [sizes.sampling(rollout) + vllm, sizes.scoring(rollout)]
        moments += [sizes.monitoring(rollout)]
        moments += [sizes.reference_pass()] * rollout.has_reference
    parts = held + max(moments, key=Counter.total)
    if target.hardware.device == "cuda":
        ours = parts.total() - parts["vLLM"]
        parts += _parts({"Overhead": _CUDA_CONTEXT + _FRAGMENTATION * ours})
    return parts


def disk_bytes(load: MemoryEstimate, launcher: Launcher) -> int:
    copies = 1 + launcher.shards_weights  # The shards, and the gathered model.
    checkpoint = load.shape.trainable * (copies * _FP32 + _ADAM)
    if load.settings.lora and launcher.zero_stage is not None:  # It saves frozen weights too.
        checkpoint += 2 * load.shape.parameters
    return load.saves * checkpoint + _FP32 * load.shape.parameters


def _parts(sizes: dict[str, float]) -> Parts:
    return Counter({role: round(size) for role, size in sizes.items()})


class _Sizes:
    def __init__(self, load: MemoryEstimate, target: Target) -> None:
        self._load, self._shape, self._launcher = load, load.shape, target.launcher
        self._compute = BYTES[target.hardware.dtype]
        self._is_deepspeed = self._launcher.zero_stage is not None
        is_in_fp32 = not (load.settings.lora or self._is_deepspeed)
        self._stored = _FP32 if is_in_fp32 else self._compute
        self._recomputes = self._launcher.checkpoints_activations or (
            arguments.recomputes_activations(load.settings, target.hardware.device == "cuda")
        )
        rows = arguments.micro_batch(load.settings, self._launcher.processes)
        self._tokens = rows * load.tokens * (1 + load.is_reward_model)

    def model_state(self) -> Parts:
        shape, launcher = self._shape, self._launcher
        weights = shape.parameters * self._stored * self._share(from_stage=3)
        master = _FP32 * (self._is_deepspeed and self._compute < _FP32)
        optimizer = shape.trainable * (_ADAM + master) * self._share(from_stage=1)
        return _parts(
            {
                "Weights": 0 if launcher.offloads_weights else weights,
                "Optimiser": 0 if launcher.offloads_optimizer else optimizer,
            }
        )

    def backward(self) -> Parts:
        shape, launcher, load = self._shape, self._launcher, self._load
        is_ddp = launcher.processes > 1 and not (launcher.is_fsdp or self._is_deepspeed)
        # DDP and DeepSpeed keep a flat copy of the gradients.
        gradients = shape.trainable * _FP32 * (1 + (is_ddp or self._is_deepspeed))
        if launcher.shards_weights:  # The embeddings, and a layer with those on either side.
            copies = 2 * shape.embedding + 3 * shape.parameters / shape.layers
        else:  # Autocast's.
            copies = shape.parameters * (self._stored > self._compute)
        kept = self._layer_values * (1 if self._recomputes else shape.layers)
        kept += shape.layers * shape.hidden * self._recomputes + 2 * shape.intermediate
        head = 0 if load.is_reward_model else self._logits
        if not load.settings.lora:
            head += 2 * _FP32 * shape.embedding  # Its gradient is summed apart, and whole.
        return _parts(
            {
                "Weights": copies * self._compute,
                "Optimiser": gradients * self._share(from_stage=2),
                "Activations": kept * self._tokens * self._compute + head,
            }
        )

    def reference(self, rollout: BesideThePolicy) -> Parts:
        size = self._shape.parameters * self._stored * self._share(from_stage=3)
        return _parts({"Reference": size * rollout.has_reference})

    def reference_pass(self) -> Parts:
        """TRL gives it to FSDP as one unit, which is gathered whole and then copied out."""
        gathered = 2 + (self._stored > self._compute) / self._launcher.processes
        whole = self._shape.parameters * self._compute * self._launcher.is_fsdp
        forward = self._forward(self._shape, self._tokens) + self._logits
        return _parts({"Reference": gathered * whole, "Activations": forward})

    def sampling(self, rollout: BesideThePolicy) -> Parts:
        shape, tokens = self._shape, rollout.sampled_rows * self._load.tokens
        is_gathered = self._launcher.zero_stage == 3 and (tokens > 0 or self._load.settings.lora)
        cache = tokens * shape.cached_a_token * self._compute
        return _parts(
            {
                "Weights": shape.parameters * self._compute * bool(is_gathered),
                "Activations": cache + self._forward(shape, tokens),
            }
        )

    def monitoring(self, rollout: BesideThePolicy) -> Parts:
        tokens = rollout.monitored_rows * self._load.tokens
        return _parts({"Activations": self._forward(self._shape, tokens)})

    def scorers(self, rollout: BesideThePolicy) -> Parts:
        model = None if rollout.offloads_reward_model else rollout.reward_model
        return _parts({"Reward model": self._whole(model), "Judge": self._whole(rollout.judge)})

    def scoring(self, rollout: BesideThePolicy) -> Parts:
        shapes = [each for each in (rollout.reward_model, rollout.judge) if each]
        tokens = min(_SCORED_TOKENS, max(self._tokens, rollout.sampled_rows * self._load.tokens))
        return _parts(
            {
                "Reward model": self._whole(rollout.reward_model) * rollout.offloads_reward_model,
                "Activations": max((self._forward(each, tokens) for each in shapes), default=0),
            }
        )

    @property
    def _layer_values(self) -> int:
        """Kept for the backward pass, a token: of two norms, attention and a gated MLP."""
        shape = self._shape
        attention = 2 * (shape.heads + shape.cache_heads) * shape.head_size
        norms = 2 * shape.hidden * (2 + _FP32 // self._compute)
        return norms + attention + 4 * shape.intermediate

    @property
    def _logits(self) -> int:
        tokens, words = map(min, _LOGITS_TILE, (self._tokens, self._shape.vocabulary))
        return 3 * _FP32 * tokens * words

    def _forward(self, shape: Shape, tokens: int) -> int:
        return tokens * (4 * shape.hidden + 3 * shape.intermediate) * self._compute

    def _whole(self, shape: Shape | None) -> int:
        return shape.parameters * self._compute if shape else 0

    def _share(self, from_stage: int) -> float:
        """ZeRO shards the optimiser from stage 1, gradients from 2, and weights from 3."""
        stage = 3 if self._launcher.is_fsdp else self._launcher.zero_stage or 0
        return 1 / self._launcher.processes if stage >= from_stage else 1
