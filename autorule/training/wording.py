"""What the policy before training makes of a reply: how fluent it is, and where it could stop.

The policy in training cannot say. It soon finds every wording but its own unlikely.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from autorule.training.distinct import left_padded
from autorule.training.sharing import UNSCORED

# Sound phrases in a new order stay above this log-probability, and broken ones fall below it.
_UNLIKELY = -6
# The same for a full stop. After SFT on longer phrases, even "Thank you." is a surprise.
_UNLIKELY_STOP = -12
_STOPS = {".", "!", "?"}

Tokens = list[int]


@dataclass(frozen=True)
class Wording:
    model: Any  # With a LoRA adapter, and TRL's fused head.
    tokenizer: Any
    batch_size: int
    forgives_stops: bool  # Or fluency would take back what a shortened reply saves.

    def fluency(self, prompts: Sequence[Tokens], replies: Sequence[Tokens]) -> Iterator[float]:
        scored = self._log_probs(prompts, replies, labels=replies)
        for reply, log_probs in zip(replies, scored, strict=True):
            bounds = [
                _UNLIKELY_STOP if self.forgives_stops and self._is_stop(token) else _UNLIKELY
                for token in reply
            ]
            yield sum(min(0.0, p - bound) for p, bound in zip(log_probs, bounds, strict=True))

    def shortened(
        self, prompts: Sequence[Tokens], replies: Sequence[Tokens]
    ) -> Iterator[list[Tokens]]:
        """For each reply, its copies in which one sentence ends early, the likeliest first."""
        cuts = [self._cuts(reply) for reply in replies]
        stops = [
            [reply[own[i]] if i in own else UNSCORED for i in range(len(reply))]
            for reply, own in zip(replies, cuts, strict=True)
        ]
        scored = self._log_probs(prompts, replies, labels=stops)
        for reply, own, log_probs in zip(replies, cuts, scored, strict=True):
            likely = [start for start in own if log_probs[start] > _UNLIKELY_STOP]
            likely.sort(key=log_probs.__getitem__, reverse=True)
            yield [reply[:start] + reply[own[start] :] for start in likely]

    def _cuts(self, reply: Tokens) -> dict[int, int]:
        """From where each word starts, but for a sentence's first, to where its sentence stops."""
        text = self.tokenizer.decode
        # In pairs, because some tokenizers drop a first token's space.
        added = (text([a, b], skip_special_tokens=True)[len(text(a)) :] for a, b in pairwise(reply))
        after = [*added, ""]
        cuts: dict[int, int] = {}
        starts: list[int] = []
        for i, token in enumerate(reply):
            is_last_of_word = not after[i][:1].strip()
            if is_last_of_word and self._is_stop(token):
                cuts |= dict.fromkeys(starts, i)
                starts = []
            elif is_last_of_word:
                starts.append(i + 1)
        return {start: stop for start, stop in cuts.items() if start < stop}

    def _is_stop(self, token: int) -> bool:
        return self.tokenizer.decode(token).strip() in _STOPS

    def _log_probs(
        self, prompts: Sequence[Tokens], replies: Sequence[Tokens], labels: Sequence[Tokens]
    ) -> Iterator[list[float]]:
        """Of each label, in the place of the reply's own token."""
        rows = [*zip(prompts, replies, labels, strict=True)]
        for start in range(0, len(rows), self.batch_size):
            batch = rows[start : start + self.batch_size]
            tokens, mask = left_padded([p + reply for p, reply, _ in batch], self.model.device)
            wanted = torch.full_like(tokens, UNSCORED)
            for row, (_, _, own) in zip(wanted, batch, strict=True):
                row[-len(own) :] = tokens.new_tensor(own)
            with self.model.disable_adapter():
                output = self.model(
                    input_ids=tokens, attention_mask=mask, labels=wanted, fused_lm_head=True
                )
            for values, (_, reply, _) in zip(output.log_probs.tolist(), batch, strict=True):
                yield values[-len(reply) :]
