"""Measure a reply's form for the reward: its length, and whether it is truncated or repeats itself.

Each measure comes from the reply's text and from what the run stores, so `score`, verl and the
server find what a trainer finds. Where one cannot be taken, the error names the key that needs it.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from autorule.core.config import Config
from autorule.core.conversation import Response, as_scored
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.files import read_versioned, write_json
from autorule.core.logs import is_main_process
from autorule.core.run import FORMAT, Run
from autorule.core.words import sentences, words
from autorule.data import Splits, load_splits
from autorule.reward.formula import Form
from autorule.reward.policy import PolicyReader

_MEASURED_PAIRS = 1000
# Sampled text can come to fewer tokens when it is tokenised again, so near the limit counts too.
_NEARLY_FULL = 0.98
_LIMIT = "max_completion_length"


class FormMeter:
    def __init__(self, config: Config, splits: Splits | None, policy: PolicyReader) -> None:
        self._policy = policy
        self._config, self._settings, self._splits = config, config.reward, splits
        self._run = Run(config.out) if config.out else None
        is_on = {
            "reward.credit_truncated": not config.reward.credit_truncated,
            "grpo.length_penalty": config.grpo.length_penalty,
        }
        self._counting = [key for key, on in is_on.items() if on]  # The terms that count tokens.

    def __getstate__(self) -> dict[str, Any]:
        """With the chosen replies' length, in place of the replies."""
        measured = {"chosen_length": self.chosen_length} if self._settings.relative_length else {}
        return {**vars(self), **measured, "_splits": None}

    @property
    def has_terms(self) -> bool:
        settings = self._settings
        return bool(self._counting or settings.relative_length or not settings.credit_repeats)

    def measure(self, responses: Sequence[Response]) -> Form:
        """The terms that count tokens count thinking too. The others go by what is scored."""
        settings, form = self._settings, Form()
        if not self.has_terms:
            return form
        scored = as_scored(responses, settings.include_thinking)
        if not settings.credit_repeats:
            form = form._replace(repeats=np.array([_repeats(each.text) for each in scored], bool))
        if settings.relative_length:
            form = form._replace(length=_lengths(scored) / self.chosen_length)
        if not self._counting:
            return form
        tokens = np.array([self._tokens(each) for each in responses])
        if free := self._config.grpo.length_penalty:
            form = form._replace(overrun=np.maximum(0, tokens / free - 1))
        if not settings.credit_truncated:
            sampled = np.maximum(tokens, [each.sampled_tokens or 0 for each in responses])
            is_known = np.array([each.is_truncated for each in responses], bool)
            form = form._replace(is_truncated=is_known | (sampled >= _NEARLY_FULL * self._limit))
        return form

    @cached_property
    def chosen_length(self) -> float:
        """The mean, as the run stored it when GRPO began, or else as the training pairs give it."""
        if self._run and self._run.chosen_length.is_file():
            return read_versioned(self._run.chosen_length, FORMAT)["characters"]
        pack = Run.pack_of(self._config)
        if pack and (length := read_versioned(pack.pack_record, FORMAT).get("chosen_length")):
            return length
        problem = "reward.relative_length compares a reply with the chosen replies"
        fix = "Give it pairs, or a trained run's config.yaml, or set reward.relative_length=0."
        config, splits = self._config, self._splits
        try:
            splits = splits or (
                load_splits(config.data, config.seed) if config.data.source else None
            )
        except AutoRuleError as error:
            raise UsageError(f"{problem}, which could not be read. {fix}\n{error}") from None
        if not (splits and (pairs := splits.train.first(_MEASURED_PAIRS).pairs)):
            raise UsageError(f"{problem}, and there are none. {fix}")
        return self._mean_length([pair.chosen_response for pair in pairs])

    def store_length(self, stand_ins: Sequence[Response] = ()) -> None:
        """Fix the run's yardstick. Where the data have no chosen replies, others must stand in."""
        assert self._run
        if stand_ins:
            self.chosen_length = self._mean_length(stand_ins)
        if is_main_process():
            write_json(
                self._run.chosen_length, {"format": FORMAT, "characters": self.chosen_length}
            )

    def _mean_length(self, responses: Sequence[Response]) -> float:
        return max(
            1.0, float(_lengths(as_scored(responses, self._settings.include_thinking)).mean())
        )

    def _tokens(self, response: Response) -> int:
        """With the one that ends it."""
        if encoder := self._policy.encoder:
            return len(encoder.tokens(response.written)) + 1
        if response.sampled_tokens is None or self._config.policy.model:
            raise self._refusal(self._policy.problem)
        return response.sampled_tokens

    @cached_property
    def _limit(self) -> float:
        if _LIMIT in (trainer := self._config.grpo.trainer):
            return trainer[_LIMIT] or np.inf
        if not self._config.policy.model:
            raise UsageError(
                f"reward.credit_truncated needs the trainer's limit. Set grpo.trainer.{_LIMIT}."
            )
        from trl import GRPOConfig

        return getattr(GRPOConfig, _LIMIT)

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(
            f"The policy's tokenizer is needed for {' and '.join(self._counting)}. {cause}\n"
            "Set policy.model, give a trained run's config.yaml, or turn that off."
        )


def _lengths(responses: Sequence[Response]) -> np.ndarray:
    """In characters, less the spaces: a policy can learn to leave those out."""
    return np.array([sum(map(len, each.text.split())) for each in responses])


def _repeats(text: str) -> bool:
    """One sentence is another, or the start of another. A list's numbers are not sentences."""
    said = sorted(words(each) for each in sentences(text) if any(map(str.isalpha, each)))
    return any(first == second[: len(first)] for first, second in pairwise(said))
