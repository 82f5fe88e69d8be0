"""Who samples GRPO's rollouts: the policy itself, vLLM beside it, or a server."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import httpx
from trl import GRPOConfig

from autorule.core.config import GrpoConfig
from autorule.core.errors import UsageError
from autorule.core.models import BYTES, GIB, Pretrained, Shape, context_length
from autorule.llm.endpoint import is_local
from autorule.llm.replies import MALFORMED
from autorule.training.memory import MemoryEstimate, Target, peak

_SPLIT = "vllm_tensor_parallel_size"
_MOST_PROMPTS = 1024  # In one request to vLLM.
_VLLM_WORKSPACE = 4 * GIB  # For its activations and CUDA graphs.
_USABLE = 0.92  # Of a GPU.


def may_colocate(settings: GrpoConfig, target: Target) -> bool:
    """`auto` leaves alone a user who has set TRL's own keys for sampling."""
    is_set = settings.trainer.keys() & {"use_vllm", "cache_implementation"}
    is_open = settings.rollouts == "auto" and not is_set
    return bool(is_open and target.gpu_bytes and find_spec("vllm"))


def vllm_share(load: MemoryEstimate, target: Target) -> float | None:
    """Of each GPU: room for a whole rollout, or what training leaves. None if that is too little.

    `load` is of sampling without vLLM.
    """
    assert load.rollout
    assert target.gpu_bytes
    training = peak(replace(load, rollout=replace(load.rollout, sampled_rows=0)), target).total()
    dtype = target.hardware.dtype
    least = load.shape.bytes_in_vllm(load.tokens, dtype, load.rollout.vllm_split) + _VLLM_WORKSPACE
    cache = load.rollout.sampled_rows * load.tokens * load.shape.cached_a_token * BYTES[dtype]
    taken = min(least + cache, _USABLE * target.gpu_bytes - training)
    return math.ceil(100 * taken / target.gpu_bytes) / 100 if taken >= least else None


def rollout_length(settings: GrpoConfig, policy: Pretrained) -> int:
    """By default vLLM wants room to cache the model's whole context, which can be tens of GiB."""
    context = context_length(policy.config(), policy.tokenizer())
    reply = settings.trainer.get("max_completion_length", GRPOConfig.max_completion_length)
    return min(settings.max_prompt_tokens + (reply or context), context)


def rollout_settings(
    settings: GrpoConfig, policy: Pretrained, share: float | None
) -> dict[str, Any]:
    """`share` is what `auto` found for a colocated vLLM."""
    mode = "colocate" if share else settings.rollouts
    if mode in ("auto", "transformers"):
        return {}
    if settings.rollouts == "server" and is_local(settings.rollout_url):  # For TRL's own client.
        known = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if (host := str(urlsplit(settings.rollout_url).hostname)) not in known.split(","):
            os.environ["no_proxy"] = f"{known},{host}".lstrip(",")
    own: dict[str, Any] = {"vllm_server_base_url": settings.rollout_url.removesuffix("/v1")}
    if mode == "colocate":
        own = {"vllm_max_model_length": rollout_length(settings, policy)}
        own |= {"vllm_gpu_memory_utilization": share} if share else {}
    # TRL's default drops a whole reply whose ratio is large, as long ones' more often are.
    own["vllm_importance_sampling_mode"] = "token_truncate"
    return {"use_vllm": True, "vllm_mode": mode, **own}


def check_rollouts(args: Any, policy: Pretrained, processes: int) -> None:
    if not args.use_vllm:
        return
    if args.vllm_mode == "colocate" and (size := getattr(args, _SPLIT)) > 1:
        Shape.of(policy).require_divisible(size, f"grpo.trainer.{_SPLIT}")
        if processes % size:
            raise UsageError(f"grpo.trainer.{_SPLIT} must divide the {processes} processes.")
    prompts = args.generation_batch_size // args.num_generations
    if args.vllm_mode == "server" and prompts > _MOST_PROMPTS:
        raise UsageError(
            f"A rollout has {prompts:,} prompts, and the server takes {_MOST_PROMPTS:,} at once. "
            "Lower grpo.batch_size, or raise grpo.trainer.num_generations."
        )
    if not find_spec("vllm"):
        raise UsageError(
            f"grpo.rollouts is {args.vllm_mode}, which needs vLLM in the trainer's own "
            "environment, to send it weights. Install AutoRule's `vllm` extra, or use "
            "--set grpo.rollouts=transformers."
        )


def rollout_room(args: Any, settings: GrpoConfig, policy: Pretrained) -> tuple[int, str]:
    """The tokens that a prompt and its reply may take, and what sets that limit."""
    limits = [(context_length(policy.config(), policy.tokenizer()), f"{policy.name} reads")]
    if args.use_vllm and args.vllm_mode == "colocate" and args.vllm_max_model_length:
        limits.append((args.vllm_max_model_length, "grpo.trainer.vllm_max_model_length is"))
    elif args.use_vllm:
        with suppress(httpx.HTTPError, *MALFORMED):  # It may be started after SFT.
            url = f"{settings.rollout_url}/models"
            card = httpx.get(url, timeout=5, trust_env=not is_local(url)).json()["data"][0]
            limits.append((int(card["max_model_len"]), "the rollout server reads"))
    return min(limits, key=lambda limit: limit[0])
