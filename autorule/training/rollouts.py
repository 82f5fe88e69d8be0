"""Who samples the rollouts: TRL's settings for it, and what must hold before a GPU is paid for."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from typing import Any

import httpx
import torch
from trl import GRPOConfig

from autorule.core.config import Config, GrpoConfig
from autorule.core.errors import UsageError
from autorule.core.launcher import Launcher
from autorule.core.logs import logger
from autorule.core.models import Pretrained, context_length
from autorule.core.shapes import Shape
from autorule.llm.branches import has_plain_attention
from autorule.llm.replies import MALFORMED
from autorule.training import distinct
from autorule.training.wording import Tokens, Wording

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


def own_sampler(config: Config, args: Any, policy: Pretrained) -> Any:
    """TRL's `rollout_func`, or None to leave the sampling to TRL."""
    obstacles = {
        "vLLM's rollouts": args.use_vllm,
        "sharded weights": Launcher.current().shards_weights,
        "grpo.trainer.generation_kwargs": args.generation_kwargs,
        "no grpo.trainer.max_completion_length": not args.max_completion_length,
        "this policy's kind of attention": not has_plain_attention(policy.config()),
    }
    obstacle = next((name for name, is_there in obstacles.items() if is_there), None)
    if config.grpo.distinct and obstacle:
        logger.warning(f"grpo.distinct has no effect with {obstacle}.")
    is_distinct = config.grpo.distinct and not obstacle
    wording = {"reward.fluency": config.reward.fluency, "grpo.shortened": config.grpo.shortened}
    for key, value in wording.items():
        if value and not (is_distinct and config.grpo.lora):
            logger.warning(f"{key} has no effect without grpo.distinct and grpo.lora.")
    if not is_distinct:
        return None
    warnings.filterwarnings("ignore", "You are using 'rollout_func'")
    if not config.grpo.lora:
        return _rollout
    return partial(_rollout, fluency=bool(config.reward.fluency), shortened=config.grpo.shortened)


def _rollout(
    prompts: Sequence[Any], trainer: Any, fluency: bool = False, shortened: int = 0
) -> dict[str, Any]:
    """TRL gives each prompt once for each reply that is wanted."""
    model, tokenizer, settings = trainer.model, trainer.processing_class, trainer.generation_config
    prompt_ids = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, return_dict=False, **trainer.chat_template_kwargs
    )
    wanted = [(prompt, len([*copies])) for prompt, copies in groupby(prompt_ids)]
    wording = Wording(model, tokenizer, trainer.args.per_device_train_batch_size, shortened > 0)
    was_training, more = model.training, {}
    model.eval()  # Or gradient checkpointing would turn off the cache.
    with torch.no_grad(), trainer.accelerator.autocast():
        groups = distinct.sample(model, wanted, settings)
        if shortened and was_training:  # The monitor's samples must be the policy's own.
            _add_shortened(
                groups, [p for p, _ in wanted], shortened, wording, settings.eos_token_id
            )
        replies = [each.tokens for group in groups for each in group]
        if fluency:
            more["fluency"] = [*wording.fluency(prompt_ids, replies)]
    model.train(was_training)
    more["weight"] = [weight for group in groups for weight in distinct.weights(group)]
    return {"prompt_ids": prompt_ids, "completion_ids": replies, "logprobs": None, **more}


def _add_shortened(
    groups: list[list[distinct.Draw]],
    prompts: Sequence[Tokens],
    most: int,
    wording: Wording,
    ends: Tokens,
) -> None:
    """Copies of each group's first reply take the places of the last to be drawn."""
    found = wording.shortened(prompts, [group[0].tokens for group in groups])
    for group, copies in zip(groups, found, strict=True):
        drawn = [each.tokens for each in group]
        if drawn[0][-1] in ends:  # A copy of a truncated reply would pass for a whole one.
            new = [copy for copy in copies if copy not in drawn][: min(most, len(group) - 1)]
            group[len(group) - len(new) :] = map(distinct.Draw, new)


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
