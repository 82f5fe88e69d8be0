"""Continuous batching on a CPU: many long generations at once, each joining as another ends.

A step reads every weight once however many sequences it serves, so a wide batch is nearly free.
What costs is attention, and the stock cache pads every sequence and copies itself at each step.
Here the sequences' new tokens go through the model as one row, and each attends to the shared
prefix and to a cache of its own, in place. That is about 3.7 times as fast as transformers'
`generate_batch` on a CPU (`experiments/libraries`), which is why it is kept.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AttentionInterface

from autorule.llm.tree_attention import shared_prefix_length

ATTENTION = "autorule_continuous"

_CACHE_BYTES = 5 << 30
_STRIDE = 256
_PROMPT_TOKENS_A_STEP = 256

# From a sequence's key, its output so far and its logits: the next token, and whether it is last.
Choose = Callable[[int, list[int], torch.Tensor], tuple[int, bool]]


@dataclass(eq=False)
class _Sequence:
    key: int
    prompt: Sequence[int]  # What follows the shared prefix.
    max_output: int
    output: list[int] = field(default_factory=list)
    cached: int = 0
    cache: dict[int, torch.Tensor] = field(default_factory=dict)  # Keys and values, by layer.

    def __len__(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def room(self) -> int:
        """The tokens that its cache is sized for. It grows in strides, to be copied seldom."""
        strides = 1 + len(self.output) // _STRIDE
        return len(self.prompt) + min(self.max_output, strides * _STRIDE)


@dataclass(frozen=True)
class _Step:
    prefix: _Sequence
    counts: list[tuple[_Sequence, int]]  # In the row's order, each with its number of new tokens.


def generate(
    model: Any, prompts: Mapping[int, list[int]], max_tokens: int, width: int, choose: Choose
) -> Iterator[tuple[int, list[int]]]:
    """Yield each prompt's key and output as it ends. The model must use `ATTENTION`."""
    shared = shared_prefix_length(list(prompts.values()))
    prefix, nothing = _Sequence(-1, next(iter(prompts.values()))[:shared], 0), _Sequence(-1, [], 0)
    while prefix.cached < shared:
        _forward(model, nothing, [prefix])
    capacity = _CACHE_BYTES // _bytes_a_token(model)
    waiting = deque(_Sequence(key, tokens[shared:], max_tokens) for key, tokens in prompts.items())
    running: list[_Sequence] = []
    while waiting or running:
        while len(running) > 1 and sum(each.room for each in running) > capacity:
            waiting.appendleft(newest := running.pop())  # It is read again when there is room.
            newest.cached, newest.cache = 0, {}
        while waiting and len(running) < width:
            if running and sum(each.room for each in (*running, waiting[0])) > capacity:
                break
            running.append(waiting.popleft())
        for sequence, logits in _forward(model, prefix, running):
            token, is_last = choose(sequence.key, sequence.output, logits)
            sequence.output.append(token)
            if is_last:
                running.remove(sequence)
                yield sequence.key, sequence.output


@torch.inference_mode()
def _forward(
    model: Any, prefix: _Sequence, sequences: Sequence[_Sequence]
) -> list[tuple[_Sequence, torch.Tensor]]:
    """Compute some uncached tokens. Returns the sequences that have none left, with logits."""
    tokens: list[int] = []
    positions: list[int] = []
    counts, ends = [], {}
    for each in sequences:
        limit = max(1, _PROMPT_TOKENS_A_STEP - len(tokens))
        new = [*each.prompt, *each.output][each.cached : each.cached + limit]
        tokens += new
        positions += range(len(prefix) + each.cached, len(prefix) + each.cached + len(new))
        counts.append((each, len(new)))
        if each.cached + len(new) == len(each):
            ends[len(tokens) - 1] = each
    logits = model(
        input_ids=torch.tensor([tokens]),
        position_ids=torch.tensor([positions]),
        logits_to_keep=torch.tensor([*ends] or [0]),
        use_cache=False,
        step=_Step(prefix, counts),
    ).logits[0]
    for each, count in counts:
        each.cached += count
    return list(zip(ends.values(), logits.float(), strict=False))


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    step: _Step,
    scaling: float,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    layer, (_, heads, _, size), groups = module.layer_idx, query.shape, key.shape[1]
    sizes = [count for _, count in step.counts]
    # Heads that share keys become rows of one product, so that the keys are read once.
    queries = (query[0] * scaling).view(groups, heads // groups, -1, size).split(sizes, dim=2)
    entries = torch.cat([key, value]).split(sizes, dim=2)
    shared_keys, shared_values = step.prefix.cache.get(layer, entries[0][:, :, :0])
    shared_keys, shared = shared_keys.mT, len(step.prefix)
    outputs = []
    for (sequence, count), rows, new in zip(step.counts, queries, entries, strict=True):
        start, end = sequence.cached, sequence.cached + count
        if (cache := sequence.cache.get(layer)) is None or cache.shape[2] < end:
            larger = new.new_empty(2, groups, sequence.room, size)
            if cache is not None:
                larger[:, :, :start] = cache[:, :, :start]
            cache = sequence.cache[layer] = larger
        cache[:, :, start:end] = new
        keys, values = cache[:, :, :end]
        rows = rows.reshape(groups, -1, size)
        scores = torch.cat([rows.bmm(shared_keys), rows.bmm(keys.mT)], dim=2)
        if count > 1:
            future = torch.ones(count, count, dtype=torch.bool).triu(1).repeat(heads // groups, 1)
            scores[:, :, -count:].masked_fill_(future, -torch.inf)
        weights = scores.softmax(-1)
        mixed = weights[:, :, shared:].bmm(values).baddbmm_(weights[:, :, :shared], shared_values)
        outputs.append(mixed.view(heads, count, size))
    return torch.cat(outputs, dim=1).transpose(0, 1)[None], None


def _bytes_a_token(model: Any) -> int:
    config = model.config
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    groups = getattr(config, "num_key_value_heads", heads)
    return 2 * config.num_hidden_layers * groups * size * model.dtype.itemsize


AttentionInterface.register(ATTENTION, _attend)
