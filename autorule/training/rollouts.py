"""Sample GRPO's rollouts with continuous batching, which on a CPU beats `generate`.

There a finished reply costs as much as a running one, and most replies end long before the last.
"""

import warnings
from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from trl import GRPOTrainer

from autorule.core.chat import ChatEncoder, Message
from autorule.core.config import GrpoConfig
from autorule.core.logs import logger
from autorule.core.models import context_length
from autorule.llm import continuous
from autorule.llm.branches import has_plain_attention
from autorule.llm.local import end_of_turn_ids, sample

_NOT_SUPPORTED = (
    "top_k", "top_p", "repetition_penalty", "generation_kwargs", "chat_template_kwargs",
)  # fmt: skip


warnings.filterwarnings("ignore", "You are using 'rollout_func'")  # Its absence is provided for.


def trainer_options(settings: GrpoConfig, shape: Any, args: Any) -> dict[str, Any]:
    """For `GRPOTrainer`. Empty where it is to sample by itself."""
    if settings.rollouts != "continuous":
        return {}
    obstacles: dict[str, Any] = {
        "it is for one process on a CPU": not args.use_cpu or args.world_size > 1,
        "this architecture is not supported": not has_plain_attention(shape),
        "it takes only temperature and min_p": settings.trainer.keys() & set(_NOT_SUPPORTED),
        "this TRL has no hook for it": "rollout_func" not in signature(GRPOTrainer).parameters,
    }
    if reason := next((reason for reason, is_so in obstacles.items() if is_so), None):
        logger.info(f"Rollouts come from transformers, and are not continuous: {reason}.")
    return {} if reason else {"rollout_func": _rollout}


def _rollout(prompts: Sequence[Sequence[Message]], trainer: Any) -> dict[str, Any]:
    args, tokenizer = trainer.args, trainer.processing_class
    model = trainer.accelerator.unwrap_model(trainer.model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # LoRA stays in.
    encoder, stops = ChatEncoder(tokenizer), end_of_turn_ids(model, tokenizer)
    inputs = [encoder.encode(prompt, for_reply=True) for prompt in prompts]
    limit = args.max_completion_length or context_length(model.config, tokenizer)

    def choose(_: int, output: list[int], logits: torch.Tensor) -> tuple[int, bool]:
        token = sample(logits, args.temperature, args.min_p)
        return token, token in stops or len(output) + 1 >= limit

    usual = model.config._attn_implementation
    model.set_attn_implementation(continuous.ATTENTION)
    try:
        outputs = dict(
            continuous.generate(model, dict(enumerate(inputs)), limit, len(inputs), choose)
        )
    finally:
        model.set_attn_implementation(usual)
    replies = [outputs[at] for at in range(len(inputs))]
    return {"prompt_ids": inputs, "completion_ids": replies, "logprobs": None}
