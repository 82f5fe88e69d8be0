"""Rollouts that we sample for TRL: distinct groups, with shortened copies and their fluency."""

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch

from autorule.core.config import Config
from autorule.core.launcher import Launcher
from autorule.core.logs import logger
from autorule.core.models import Pretrained
from autorule.llm.branches import has_plain_attention
from autorule.training import distinct
from autorule.training.wording import Tokens, Wording


def rollout_func(config: Config, args: Any, policy: Pretrained) -> Any:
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
