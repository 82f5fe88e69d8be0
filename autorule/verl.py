"""The reward as verl's custom reward function. `docs/other-trainers.md` has the settings."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from autorule.core.errors import UsageError
from autorule.core.markup import read_rollout
from autorule.data import to_response
from autorule.integrations.batcher import Batcher
from autorule.pipeline.settings import load_config
from autorule.reward import RuleReward

_batchers: dict[str, Batcher] = {}
_opening = threading.Lock()


def compute_score(
    data_source: Any,
    solution_str: str,
    ground_truth: Any = None,
    extra_info: Mapping[str, Any] | None = None,
    config: str | None = None,
    **_: Any,
) -> dict[str, float]:
    """Raises where a reply cannot be scored, since verl has no way to leave one out."""
    if not (config := config or os.environ.get("AUTORULE_CONFIG")):
        raise UsageError("Name a config in reward_kwargs.config, or in AUTORULE_CONFIG.")
    extra_info = extra_info or {}
    if (prompt := extra_info.get("prompt")) is None:
        raise UsageError(
            "verl does not pass the prompt. Copy it into each row's extra_info.prompt."
        )
    with _opening:  # verl calls from many threads.
        if config not in _batchers:
            _batchers[config] = Batcher(RuleReward(load_config(config, {})))
    column = _batchers[config].reward.checklist_column
    if column and column not in extra_info:
        raise UsageError(f"data.map names the column {column!r}. Copy it into extra_info.")
    own = extra_info[column] if column else None
    # verl counts the prompt as a turn. Where it does count, the policy cannot make one up.
    turns = extra_info.get("num_turns")
    opening = _batchers[config].reward.policy.opening
    rollout = read_rollout(solution_str, opening, None if turns is None else bool(turns > 2))
    response = to_response(prompt, [rollout], "extra_info", own)
    (row,) = _batchers[config].submit([response]).result()
    return {"score": row["reward"], "rule_mean": row["score"]}
