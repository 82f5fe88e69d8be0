"""Put a reward model's raw scores on a standard scale."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from autorule.core.chat import Response, as_scored
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.files import read_versioned, write_json
from autorule.core.logs import logger
from autorule.data import PreferencePair, Splits

FORMAT = 1

_MIN_PAIRS = 4


class Scorer(Protocol):
    """A reward model, in this process or served."""

    def score(self, responses: Sequence[Response]) -> np.ndarray: ...


def score_pairs(
    model: Scorer, pairs: Sequence[PreferencePair], include_thinking: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The raw scores of the chosen replies, and of the rejected ones."""
    chosen = as_scored((pair.chosen_response for pair in pairs), include_thinking)
    rejected = as_scored((pair.rejected_response for pair in pairs), include_thinking)
    return model.score(chosen), model.score(rejected)


@dataclass(frozen=True)
class Calibration:
    mean: float = 0.0
    std: float = 1.0
    chosen_quantiles: tuple[float, ...] = ()  # Of raw scores, at each whole percent from 0 to 100.

    @classmethod
    def fit(cls, model: Scorer, splits: Splits | None, include_thinking: bool) -> "Calibration":
        if splits is None or not splits.has_pairs:
            logger.warning(
                "there are no pairs to standardise the reward model on; using its raw scores."
            )
            return cls()
        pairs = splits.select.pairs
        if len(pairs) < _MIN_PAIRS:
            logger.warning(
                f"the select split has {len(pairs)} pairs; standardising on training pairs too."
            )
            pairs += splits.train.first(256).pairs
        chosen, rejected = score_pairs(model, pairs, include_thinking)
        both = np.concatenate([chosen, rejected])
        if not both.std() > 0:
            raise AutoRuleError(
                "The reward model's scores are all equal, or some are missing. Check its server, "
                "train it with a lower rm.trainer.learning_rate, or name another."
            )
        quantiles = np.percentile(chosen, range(101)).tolist()
        return cls(float(both.mean()), float(both.std()), tuple(quantiles))

    def chosen_quantile(self, quantile: float) -> float:
        if not self.chosen_quantiles:
            raise UsageError(
                "reward.floor is a quantile of chosen replies, and there are no pairs. "
                "Give data.source pairs, or use --set reward.floor=null."
            )
        return float(np.interp(quantile * 100, range(101), self.chosen_quantiles))

    def save(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, **asdict(self)})

    @classmethod
    def load(cls, path: Path) -> "Calibration":
        values = read_versioned(path, FORMAT)
        return cls(values["mean"], values["std"], tuple(values["chosen_quantiles"]))
