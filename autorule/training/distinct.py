"""Sample each group without replacement, so that a policy that has settled still tries things.

This is stochastic beam search (Kool, van Hoof and Welling, 2019), told as a race. Each possible
reply arrives after a random wait, at a rate equal to its probability, and the first few make the
group. A prefix arrives with its first reply, so only that many prefixes need be kept at each token.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from trl.trainer.utils import pad

from autorule.llm.branches import cache_argument


@dataclass(order=True)
class _Prefix:
    log_arrival: float
    log_prob: float = field(compare=False)
    tokens: list[int] = field(compare=False)
    row: int = field(compare=False)  # Of the batch, which holds its cache.
    has_ended: bool = field(default=False, compare=False)


class Draw(NamedTuple):
    tokens: list[int]
    probability: float = 0  # Under the policy. A filler or an edited copy has none of its own.


def sample(model: Any, wanted: Sequence[tuple[list[int], int]], settings: Any) -> list[list[Draw]]:
    """That many replies to each prompt. One repeats only where `settings` allow no others."""
    prompts, sizes = zip(*wanted, strict=True)
    tokens, mask = left_padded(prompts, model.device)
    cache, processors = transformers.DynamicCache(), _processors(settings)
    groups = [[_Prefix(-math.inf, 0, [], row)] for row in range(len(prompts))]
    for _ in range(settings.max_new_tokens):
        new = slice(cache.get_seq_length(), None)
        logits = model(
            input_ids=tokens[:, new],
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, new],
            use_cache=True,
            logits_to_keep=1,
            **{cache_argument(model): cache},
        ).logits[:, 0]
        races = _races(processors(tokens, logits.float()).softmax(-1), max(sizes))
        groups = [
            heapq.nsmallest(size, _extended(group, races, settings.eos_token_id))
            for group, size in zip(groups, sizes, strict=True)
        ]
        if not (running := [each for group in groups for each in group if not each.has_ended]):
            break
        rows, last = tokens.new_tensor([(each.row, each.tokens[-1]) for each in running]).T
        cache.reorder_cache(rows)
        tokens = torch.column_stack([tokens[rows], last])
        mask = torch.column_stack([mask[rows], torch.ones_like(last)])
        for row, each in enumerate(running):
            each.row = row
    return [
        [Draw(each.tokens, math.exp(each.log_prob)) for each in group]
        + [Draw(each.tokens) for each in islice(cycle(group), size - len(group))]
        for group, size in zip(groups, sizes, strict=True)
    ]


def weights(group: Sequence[Draw]) -> list[float]:
    """How much of the policy each reply stands for, with a mean of 1. They split the undrawn."""
    undrawn = max(0, 1 - sum(each.probability for each in group))
    return [each.probability * len(group) + undrawn for each in group]


_Race = list[tuple[int, float, float]]


def _races(probabilities: torch.Tensor, places: int) -> list[_Race]:
    """For each row, its first tokens to arrive: each with the logs of its lag and probability."""
    waits = torch.rand_like(probabilities).log_().neg_().div_(probabilities)
    waits, tokens = waits.topk(min(places, waits.shape[1]), largest=False)
    columns = (tokens, (waits - waits[:, :1]).log(), probabilities.gather(1, tokens).log())
    return [[*zip(*row, strict=True)] for row in zip(*(c.tolist() for c in columns), strict=True)]


def _extended(group: list[_Prefix], races: list[_Race], ends: list[int]) -> Iterator[_Prefix]:
    for prefix in group:
        if prefix.has_ended:
            yield prefix
            continue
        for token, lag, log_prob in races[prefix.row]:
            if lag < math.inf:
                arrival = np.logaddexp(prefix.log_arrival, lag - prefix.log_prob)
                tokens = [*prefix.tokens, token]
                yield _Prefix(
                    arrival, prefix.log_prob + log_prob, tokens, prefix.row, token in ends
                )


def _processors(settings: Any) -> Any:
    kinds = (
        (transformers.RepetitionPenaltyLogitsProcessor, float(settings.repetition_penalty)),
        (transformers.TemperatureLogitsWarper, float(settings.temperature)),
        (transformers.TopKLogitsWarper, settings.top_k),
        (transformers.TopPLogitsWarper, settings.top_p < 1 and settings.top_p),
        (transformers.MinPLogitsWarper, settings.min_p),
    )
    return transformers.LogitsProcessorList(kind(value) for kind, value in kinds if value)


def left_padded(rows: Sequence[list[int]], device: Any) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = pad([torch.tensor(row, device=device) for row in rows], -1, padding_side="left")
    return tokens.clamp(min=0), (tokens >= 0).long()
