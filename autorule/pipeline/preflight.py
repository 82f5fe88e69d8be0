"""What `train --dry-run` checks of the machine: packages, ports, GPU memory and disk."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from packaging.requirements import Requirement

from autorule.core import hardware
from autorule.core.config import Config, LoraConfig
from autorule.core.errors import UsageError
from autorule.core.hardware import Launcher
from autorule.core.models import gibibytes
from autorule.core.run import Run
from autorule.llm.dry_run import Step
from autorule.pipeline import jobs
from autorule.training import memory
from autorule.training.loop import Stats
from autorule.training.memory import MemoryEstimate, Parts, Target

_LOOPBACK = ("localhost", "127.0.0.1")


class TrainingPlan(NamedTuple):
    target: Target
    stats: dict[str, Stats]
    memory: dict[str, Parts]  # For each GPU, by stage.
    calls: list[Step]
    disk_bytes: int
    problems: list[str]


def check(
    config: Config,
    rows: Any,
    stage: str | None,
    launcher: Launcher,
    gpu_memory: float | None,
    accept_changes: bool,
) -> TrainingPlan:
    """Loads no weights, and writes nothing. `gpu_memory`, in GiB, plans for absent GPUs."""
    target = Target(launcher, *hardware.planned(config.device, config.dtype, gpu_memory))
    plans, run = (
        jobs.plan_training(config, rows, stage, target, accept_changes),
        Run(str(config.out)),
    )
    loads = {
        name: plan.load
        for name, plan in plans.items()
        if plan.load and not run.stage(name).finished
    }
    used = (file for name in loads for file in run.stage(name).checkpoints.rglob("*"))
    disk = sum(memory.disk_bytes(load, launcher) for load in loads.values())
    disk = max(0, disk - sum(file.stat().st_size for file in used))
    problems = [
        *_packages(config, launcher, "grpo" in loads),
        *_ports(config, launcher),
        *_wrapping(loads, launcher),
        *(each for name, load in loads.items() for each in _memory(name, load, target)),
        *_disk(disk, run),
    ]
    return TrainingPlan(
        target,
        stats={name: plan.stats for name, plan in plans.items()},
        memory={name: memory.peak(load, target) for name, load in loads.items()},
        calls=[plan.calls for plan in plans.values() if plan.calls],
        disk_bytes=disk,
        problems=problems,
    )


def _packages(config: Config, launcher: Launcher, has_grpo: bool) -> Iterator[str]:
    wanted = {
        "deepspeed": launcher.zero_stage is not None,
        "vllm": has_grpo and config.grpo.rollouts in ("colocate", "server"),
    }
    extras = [name for name, is_wanted in wanted.items() if is_wanted]
    for name in extras:
        if not find_spec(name):
            yield f"This launch needs {name}. Install AutoRule's `{name}` extra."
    for owner in ("autorule", *extras):
        yield from _conflicts(owner, extras if owner == "autorule" else [])


def _conflicts(owner: str, extras: list[str]) -> Iterator[str]:
    """Installed packages whose versions `owner` does not take."""
    for distribution in list(metadata.distributions(name=owner))[:1]:
        for need in map(Requirement, distribution.requires or ()):
            marker = need.marker
            if marker and not any(marker.evaluate({"extra": each}) for each in ("", *extras)):
                continue
            for found in list(metadata.distributions(name=need.name))[:1]:
                if not need.specifier.contains(found.version, prereleases=True):
                    yield (
                        f"{owner} needs {need.name}{need.specifier}, and {found.version} is "
                        "installed. Install AutoRule and its extras together, with constraints.txt."
                    )


def _ports(config: Config, launcher: Launcher) -> Iterator[str]:
    urls = {"the judge": [config.judge.url, *config.judge.replicas]}
    urls["the reward model"] = [config.reward_model.url, *config.reward_model.replicas]
    if config.grpo.rollouts == "server":
        urls["the rollout server"] = [config.grpo.rollout_url]
    if launcher.port and launcher.processes > 1:
        urls["the launcher"] = [f"tcp://localhost:{launcher.port}"]
        try:
            hardware.require_free("127.0.0.1", launcher.port, "main_process_port")
        except UsageError as error:
            yield str(error)
    holders: dict[tuple[str, int | None], str] = {}
    for role, own in urls.items():
        for parts in map(urlsplit, filter(None, own)):
            host = "localhost" if parts.hostname in _LOOPBACK else str(parts.hostname)
            first = holders.setdefault((host, parts.port), role)
            # One gateway may serve two models, but the trainer overwrites the rollout server's.
            if first != role and role not in ("the judge", "the reward model"):
                yield f"{first.capitalize()} and {role} are both at {parts.netloc}. Move one."


def _wrapping(loads: Mapping[str, MemoryEstimate], launcher: Launcher) -> Iterator[str]:
    for name, load in loads.items():
        if absent := set(launcher.layer_classes) - load.shape.module_classes:
            yield (
                f"{name} trains {load.shape.name}, which has no {min(absent)}. Remove "
                "fsdp_transformer_layer_cls_to_wrap, and each model names its own layers."
            )


def _memory(name: str, load: MemoryEstimate, target: Target) -> Iterator[str]:
    if not (capacity := target.gpu_bytes):
        return
    least, taken = load.vllm_bytes(target)
    if least > taken:
        yield (
            f"vLLM needs {gibibytes(least)} of each GPU, and is given {gibibytes(taken)}. Raise "
            "grpo.trainer.vllm_gpu_memory_utilization or vllm_tensor_parallel_size, or use "
            "grpo.rollouts=server."
        )
    if (need := memory.peak(load, target).total()) > capacity:
        sized = [
            (memory.peak(other, on).total(), how)
            for how, other, on in _remedies(name, load, target)
        ]
        helpful = [
            f"\n  {gibibytes(size)} {how}" for size, how in sorted(sized) if size < 0.98 * need
        ]
        yield (
            f"{name} needs about {gibibytes(need)} of each GPU, which has {gibibytes(capacity)}. "
            f"{'It would need:' if helpful else 'Use a smaller model.'}{''.join(helpful)}"
        )


def _remedies(
    name: str, load: MemoryEstimate, target: Target
) -> Iterator[tuple[str, MemoryEstimate, Target]]:
    """One change each."""
    launcher, settings = target.launcher, load.settings
    if launcher.shards_weights:
        more = replace(launcher, processes=2 * launcher.processes)
        if not (settings.batch_size or 0) % more.processes:
            yield f"on {more.processes} GPUs", load, target._replace(launcher=more)
    for file, sharded in (("fsdp", {"is_fsdp": True}), ("zero3", {"zero_stage": 3})):
        other = Launcher(launcher.processes, **sharded)
        yield f"with pipelines/accelerate/{file}.yaml", load, target._replace(launcher=other)
    one_row = {"trainer": settings.trainer | {"per_device_train_batch_size": 1}}
    smaller = replace(load, settings=settings.model_copy(update=one_row))
    yield f"with {name}.trainer.per_device_train_batch_size=1", smaller, target
    rollout = load.rollout
    if not settings.lora:
        adapted = replace(
            load,
            settings=settings.model_copy(update={"lora": LoraConfig()}),
            shape=replace(load.shape, trainable=load.shape.parameters // 100),
            rollout=rollout and replace(rollout, has_reference=False),
        )
        yield f"with {name}.lora={{rank: 16}}", adapted, target
    if not rollout:
        return
    changes = {
        "with reward_model.offload=true": replace(rollout, offloads_reward_model=True),
        "with the judge served (--judge-url)": replace(rollout, judge=None),
        "with grpo.rollouts=server": replace(rollout, sampled_rows=0, vllm_share=0),
        "with grpo.trainer.beta=0": replace(rollout, has_reference=False),
    }
    yield from ((how, replace(load, rollout=each), target) for how, each in changes.items())


def _disk(need: int, run: Run) -> Iterator[str]:
    path = run.path.absolute()
    free = shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free
    if need > free:
        yield (
            f"Models and checkpoints will take about {gibibytes(need)}, and {run.path} has "
            f"{gibibytes(free)} free. Choose another --out, or train with LoRA."
        )
