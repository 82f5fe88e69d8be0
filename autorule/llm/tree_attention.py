"""Run many continuations of one prefix as a single packed sequence.

A tree attention mask lets each branch see the prefix and itself alone. The prefix is computed
and held in memory once, and branches need no padding.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import DynamicCache

_PREFIX, _PADDING = -1, -2

# These take positions and the mask from their caller and mix tokens in no other way. Recurrent
# layers, ALiBi or a sliding window would let branches see each other or lose the prefix.
_PLAIN_ATTENTION = {
    "gpt2", "granite", "llama", "mistral", "olmo2", "qwen2", "qwen3", "qwen3_moe", "smollm3",
}  # fmt: skip


def has_plain_attention(config: Any) -> bool:
    return config.model_type in _PLAIN_ATTENTION and not getattr(config, "sliding_window", None)


def supports_tree_attention(model: Any) -> bool:
    takes_any_mask = model.config._attn_implementation in ("sdpa", "eager")
    return takes_any_mask and has_plain_attention(model.config)


def cache_argument(model: Any) -> str:
    """Later releases of transformers renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def shared_prefix_length(sequences: Sequence[Sequence[int]]) -> int:
    """The tokens that all sequences start with, leaving each at least one of its own."""
    limit = min(map(len, sequences)) - 1
    first, last = min(sequences, key=tuple), max(sequences, key=tuple)
    return next((index for index in range(limit) if first[index] != last[index]), limit)


class AttentionTree:
    """A batch of prefixes, the same branches grown from each, and their key-value cache."""

    def __init__(self, model: Any, prefixes: Sequence[Sequence[int]]) -> None:
        self._model = model
        self._width = max(map(len, prefixes))
        # Padded on the left, so that a branch ends in the same column of every row.
        gaps = [self._width - len(prefix) for prefix in prefixes]
        self._prefixes = self._tensor(
            [[0] * gap + [*p] for gap, p in zip(gaps, prefixes, strict=True)]
        )
        self._gaps = self._tensor(gaps)[:, None]
        self._cache = DynamicCache()
        self._owners: list[int] = []  # The branch that each cached column belongs to.
        self._lengths: dict[int, int] = {}

    @torch.inference_mode()
    def extend(self, branches: Mapping[int, Sequence[int]]) -> torch.Tensor:
        """Append tokens to the numbered branches. Returns next-token logits: prefix x branch."""
        uncached = self._prefixes[:, len(self._owners) :]
        positions = list(range(uncached.shape[1]))
        self._owners += [_PREFIX] * len(positions)
        tokens: list[int] = []
        ends = []
        for branch, new in branches.items():
            start = self._lengths.get(branch, self._width)
            self._lengths[branch] = start + len(new)
            tokens.extend(new)
            positions += range(start, start + len(new))
            self._owners += [branch] * len(new)
            ends.append(len(positions) - 1)
        output = self._model(
            input_ids=torch.cat([uncached, self._tensor(tokens).expand(len(uncached), -1)], dim=1),
            position_ids=(self._tensor(positions) - self._gaps).clamp(min=0),
            attention_mask=self._mask(len(positions)),
            use_cache=True,
            logits_to_keep=self._tensor(ends),
            **{cache_argument(self._model): self._cache},
        )
        return output.logits.float()

    def prune(self) -> None:
        """Forget the branches and keep the computed prefixes."""
        if (surplus := len(self._owners) - self._width) > 0:
            self._cache.crop(-surplus)
            del self._owners[self._width :]
        self._lengths.clear()

    def _mask(self, new_columns: int) -> torch.Tensor:
        columns = torch.arange(len(self._owners), device=self._model.device)
        owners = torch.where(columns < self._gaps, _PADDING, self._tensor(self._owners))
        keys, queries = owners[:, None, :], owners[:, -new_columns:, None]
        visible = ((keys == _PREFIX) | (keys == queries)) & (
            columns <= columns[-new_columns:, None]
        )
        mask = torch.zeros_like(visible, dtype=self._model.dtype)
        return mask.masked_fill_(~visible, torch.finfo(mask.dtype).min)[:, None]

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._model.device)
