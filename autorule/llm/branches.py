"""Run many continuations of one prefix as a single packed sequence.

A tree attention mask lets each branch see the prefix and itself alone. The prefix is computed
and held in memory once, and nothing is spent on padding.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import DynamicCache

_PREFIX = -1

# These take positions and the mask from their caller and mix tokens in no other way. Recurrent
# layers, ALiBi or a sliding window would let branches see each other or lose the prefix.
_PLAIN_ATTENTION = {"gpt2", "granite", "llama", "mistral", "olmo2", "qwen2", "qwen3", "qwen3_moe"}


def supports_branches(model: Any) -> bool:
    config = model.config
    return (
        config.model_type in _PLAIN_ATTENTION
        and not getattr(config, "sliding_window", None)
        and config._attn_implementation in ("sdpa", "eager")
    )


def shared_prefix_length(sequences: Sequence[Sequence[int]]) -> int:
    """The tokens that all sequences start with, leaving each at least one of its own."""
    limit = min(map(len, sequences)) - 1
    first, last = min(sequences, key=tuple), max(sequences, key=tuple)
    return next((index for index in range(limit) if first[index] != last[index]), limit)


class BranchTree:
    """One prefix and the branches grown from it, with their key-value cache."""

    def __init__(self, model: Any, prefix: Sequence[int]) -> None:
        self.prefix = list(prefix)
        self._model = model
        self._cache = DynamicCache()
        self._owners: list[int] = []  # The branch that each cached token belongs to.
        self._lengths: dict[int, int] = {}

    @torch.inference_mode()
    def extend(self, branches: Mapping[int, Sequence[int]]) -> torch.Tensor:
        """Append tokens to the numbered branches; return each one's next-token logits."""
        tokens = [] if self._owners else list(self.prefix)
        positions = list(range(len(tokens)))
        self._owners += [_PREFIX] * len(tokens)
        ends = []
        for branch, new in branches.items():
            start = self._lengths.get(branch, len(self.prefix))
            self._lengths[branch] = start + len(new)
            tokens += new
            positions += range(start, start + len(new))
            self._owners += [branch] * len(new)
            ends.append(len(tokens) - 1)
        device = self._model.device
        output = self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            attention_mask=self._mask(len(tokens)),
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=torch.tensor(ends, device=device),
        )
        return output.logits[0].float()

    def prune(self) -> None:
        """Forget the branches and keep the computed prefix."""
        if surplus := len(self._owners) - len(self.prefix) if self._owners else 0:
            self._cache.crop(-surplus)
            del self._owners[len(self.prefix) :]
        self._lengths.clear()

    def _mask(self, new_tokens: int) -> torch.Tensor:
        device, dtype = self._model.device, self._model.dtype
        owners = torch.tensor(self._owners, device=device)
        order = torch.arange(len(owners), device=device)
        related = (owners == _PREFIX) | (owners == owners[-new_tokens:, None])
        visible = related & (order <= order[-new_tokens:, None])
        mask = torch.zeros(visible.shape, dtype=dtype, device=device)
        return mask.masked_fill_(~visible, torch.finfo(dtype).min)[None, None]
