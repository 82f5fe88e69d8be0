"""What lets the GPU code paths run on CPU ranks, and what a test records of them."""

import os
import re
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def record_weights():
    def record(optimizer, *_):
        weights = [
            p.detach().flatten() for group in optimizer.param_groups for p in group["params"]
        ]
        seen = {"world": torch.distributed.get_world_size(), "weights": torch.cat(weights)}
        torch.save(seen, f"rank-{torch.distributed.get_rank()}.pt")

    register_optimizer_step_post_hook(record)


def shard_on_cpu():
    """accelerate shards only among GPUs, so it is told that these ranks are some."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    if not {"ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"} & os.environ.keys():
        return
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.wait_for_everyone = lambda _: torch.distributed.barrier()
    start_partial, start_whole = PartialState.__init__, AcceleratorState.__init__
    PartialState.__init__ = lambda self, cpu=False, **more: start_partial(self, False, **more)
    AcceleratorState.__init__ = lambda self, cpu=False, **more: start_whole(self, **more)
    if os.environ.get("ACCELERATE_USE_DEEPSPEED"):
        import deepspeed.comm.torch

        deepspeed.comm.torch.build_shm_op = lambda: None  # It would compile a kernel.


def colocate_on_cpu():
    """vLLM's CPU build repacks its weights, and could then not be sent new ones."""
    from vllm import LLM
    from vllm.model_executor.layers import utils

    def plain(layer, *_, **__):
        layer.cpu_linear = torch.nn.functional.linear

    def in_fp32(self, **settings):  # In bf16, rounding would hide stale weights.
        print(f"vLLM reads {settings['max_model_len']} tokens", flush=True)
        start(self, **settings, dtype="float32")

    start, LLM.__init__ = LLM.__init__, in_fp32
    utils.dispatch_cpu_unquantized_gemm = plain


def with_gpu_memory():
    """`rollouts: auto` asks how much there is."""
    from autorule.core import hardware

    hardware.planned = lambda device, dtype, _: (hardware.detect(device, dtype), 80 * 2**30)


def record_peaks():
    """For each stage, the most resident memory between its first step and its second."""

    def record(*_):
        steps.append(None)
        if len(steps) % 2:
            Path("/proc/self/clear_refs").write_text("5")
            return
        status = Path("/proc/self/status").read_text()
        peak, mapped = (int(re.search(rf"{k}:\s+(\d+)", status)[1]) for k in ("VmHWM", "RssFile"))
        with open(f"peaks-{os.environ['RANK']}.txt", "a") as file:
            print((peak - mapped) * 1024, file=file)

    steps = []
    register_optimizer_step_post_hook(record)
