"""Who samples the rollouts: TRL's settings for it, and what must hold before a GPU is paid for."""

from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import httpx
from trl import GRPOConfig

from autorule.core.config import GrpoConfig
from autorule.core.errors import UsageError
from autorule.core.models import Pretrained, Shape, context_length
from autorule.llm.replies import MALFORMED

_SPLIT = "vllm_tensor_parallel_size"


def max_length(settings: GrpoConfig, policy: Pretrained) -> int:
    """By default vLLM wants room to cache the model's whole context, which can be tens of GiB."""
    context = context_length(policy.config(), policy.tokenizer())
    reply = settings.trainer.get("max_completion_length", GRPOConfig.max_completion_length)
    return min(settings.max_prompt_tokens + (reply or context), context)


def trainer_settings(settings: GrpoConfig, policy: Pretrained) -> dict[str, Any]:
    if settings.rollouts == "transformers":
        return {}
    own: dict[str, Any] = {"vllm_server_base_url": settings.rollout_url.removesuffix("/v1")}
    if settings.rollouts == "colocate":
        own = {"vllm_max_model_length": max_length(settings, policy)}
    return {"use_vllm": True, "vllm_mode": settings.rollouts, **own}


def check(args: Any, policy: Pretrained, processes: int) -> None:
    if not args.use_vllm:
        return
    if args.vllm_mode == "colocate" and (size := getattr(args, _SPLIT)) > 1:
        Shape.of(policy).require_divisible(size, f"grpo.trainer.{_SPLIT}")
        if processes % size:
            raise UsageError(f"grpo.trainer.{_SPLIT} must divide the {processes} processes.")
    if not find_spec("vllm"):
        raise UsageError(
            f"grpo.rollouts is {args.vllm_mode}, which needs vLLM in the trainer's own "
            "environment, to send it weights. Install AutoRule's `vllm` extra, or use "
            "--set grpo.rollouts=transformers."
        )


def room(args: Any, settings: GrpoConfig, policy: Pretrained) -> tuple[int, str]:
    """The tokens that a prompt and its reply may take, and what sets that limit."""
    limits = [(context_length(policy.config(), policy.tokenizer()), f"{policy.name} reads")]
    if args.use_vllm and args.vllm_mode == "colocate" and args.vllm_max_model_length:
        limits.append((args.vllm_max_model_length, "grpo.trainer.vllm_max_model_length is"))
    elif args.use_vllm:
        with suppress(httpx.HTTPError, *MALFORMED):  # It may be started after SFT.
            card = httpx.get(f"{settings.rollout_url}/models", timeout=5).json()["data"][0]
            limits.append((int(card["max_model_len"]), "the rollout server reads"))
    return min(limits, key=lambda limit: limit[0])
