"""Replies from the starting policy, drawn as GRPO will draw them."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice

from trl import GRPOConfig

from autorule.core.chat import ChatEncoder
from autorule.core.config import Config
from autorule.core.conversation import Messages, Response
from autorule.core.errors import UsageError
from autorule.core.logs import check_failures
from autorule.core.models import Pretrained
from autorule.llm import Sampling, load_model
from autorule.llm.generation import generate_with_progress

_BATCH_ROWS = 32


def rollout_sampling(config: Config) -> Sampling:
    own = config.grpo.trainer
    tokens = own.get("max_completion_length") or GRPOConfig.max_completion_length
    return Sampling(tokens, own.get("temperature", GRPOConfig.temperature), config.seed)


def sample_policy(
    config: Config, policy: Pretrained, asked: Sequence[Messages], count: int
) -> list[Response]:
    given = config.grpo.template_kwargs
    encoder = ChatEncoder(policy.chat_tokenizer("policy"), given)
    fitting = encoder.prompts_within(asked, config.grpo.max_prompt_tokens)
    if not (prompts := list(islice(cycle(fitting), count))):
        raise UsageError("No prompt fits grpo.max_prompt_tokens. Raise it.")
    model = load_model(policy, config.hardware, "policy", _BATCH_ROWS)
    sampling = rollout_sampling(config).with_template_kwargs(given)
    answers = sorted(generate_with_progress(model, prompts, sampling, "sample"))
    failures = Counter(each.error for _, each in answers if each.error)
    check_failures(failures, len(prompts), "samples failed", "Fix that")
    return [Response.of(prompts[at], [each.turn]) for at, each in answers if not each.error]
