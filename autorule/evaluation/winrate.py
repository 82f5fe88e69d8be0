"""Win rates from annotations in AlpacaEval's shape. `docs/evaluation.md` gives the method."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, ndtri

from autorule.core import stats
from autorule.core.errors import UsageError
from autorule.core.readers import Source, read_records
from autorule.core.readers.cells import number

Row = dict[str, Any]

# AlpacaEval 2 adds, at this weight, the annotations of its baseline told to be brief and to be
# wordy. Rows drawn from those two models' published length and difficulty terms stand in for them.
_ANCHOR_WEIGHT = 0.2
_ANCHOR_TERMS = np.array([0, 1.61, 0.76])
_RIDGE = 1e-4  # Only enough to keep a fit finite. More would pull a few prompts to 50%.
_REFITS = 200


def read_annotations(path: Source) -> dict[str, list[Row]]:
    """By the policy under test, which is `output_2`'s generator."""
    groups: dict[str, list[Row]] = {}
    for where, row in read_records(path, "instruction", "output_1", "output_2", "preference"):
        preference = number(row["preference"])
        if preference is not None and not (preference == 0 or 1 <= preference <= 2):
            raise UsageError(f"{where}: a preference runs from 1 to 2, not {preference:g}. Fix it.")
        groups.setdefault(str(row.get("generator_2", "policy")), []).append(row)
    return groups


def read_difficulties(path: Path) -> dict[str | int, float]:
    """By instruction, or by row number where the file has no instructions, as the official one."""
    found: dict[str | int, float] = {}
    for index, (where, row) in enumerate(read_records(path, "instruction_difficulty")):
        if (value := number(row["instruction_difficulty"])) is None:
            raise UsageError(f"{where}: instruction_difficulty must be a number. Fix it.")
        found[_key(row["instruction"]) if "instruction" in row else index] = value
    return found


def summarise(rows: Sequence[Row], difficulties: Mapping[str | int, float] | None) -> Row:
    """Rates are in percent. A row with no preference is a failure, and is left out."""
    preferences = np.array([number(row["preference"]) for row in rows], dtype=float)
    wins = np.where(preferences == 0, 1.5, preferences) - 1  # Older files write a tie as 0.
    if not (known := ~np.isnan(wins)).any():
        raise UsageError("No row has a preference, so there is no win rate. Judge them again.")
    lengths = np.array(
        [len(str(r["output_2"] or "")) - len(str(r["output_1"] or "")) for r in rows]
    )
    hardness = None if difficulties is None else _look_up(rows, difficulties)[known]
    raw = stats.over_prompts(wins[known], np.arange(known.sum()))
    controlled = _length_controlled(wins[known], lengths[known], hardness)
    assert raw
    return {
        "n": raw.n,
        "failures": int((~known).sum()),
        "ties": int((wins == 0.5).sum()),
        "win_rate": 100 * raw.value,
        "win_rate_interval": [100 * raw.low, 100 * raw.high],
        "lc_win_rate": 100 * controlled.value,
        "lc_win_rate_interval": [100 * controlled.low, 100 * controlled.high],
        "with_difficulties": difficulties is not None,
        "picks_first": _position_bias(rows),
    }


def _key(instruction: Any) -> str:
    return " ".join(str(instruction).split())


def _look_up(rows: Sequence[Row], difficulties: Mapping[str | int, float]) -> np.ndarray:
    by_number = 0 in difficulties and len(rows) == len(difficulties)
    keys = [at if by_number else _key(row["instruction"]) for at, row in enumerate(rows)]
    if missing := [key for key in keys if key not in difficulties]:
        raise UsageError(
            f"{len(missing)} of {len(rows)} instructions have no difficulty, such as "
            f"{missing[0]!r:.80}. Give the file for these prompts, or leave it out."
        )
    return np.array([difficulties[key] for key in keys])


def _position_bias(rows: Sequence[Row]) -> Row | None:
    """Among verdicts that name a side, the share for the one shown first. A fair judge has half."""
    picks = [
        (at, pick == "A")
        for at, row in enumerate(rows)
        for pick in row.get("picks") or ()
        if pick in ("A", "B")
    ]
    found = picks and stats.over_prompts(*np.array(picks, dtype=float).T[::-1])
    return asdict(found) if found else None


def _length_controlled(
    wins: np.ndarray, lengths: np.ndarray, hardness: np.ndarray | None
) -> stats.Estimate:
    """The win rate that a logistic model predicts for replies as long as the baseline's."""
    count = len(wins)
    scaled = np.tanh(lengths / (lengths.std() or np.abs(lengths).max() or 1))
    difficulty = np.zeros(count) if hardness is None else hardness
    features = np.column_stack([np.ones(count), scaled, difficulty])

    rng = np.random.default_rng(0)
    spread = rng.permutation(ndtri((np.arange(count) + 0.5) / count)) + (-1) ** np.arange(count)
    anchors = np.column_stack([np.zeros(count), np.tanh(spread), difficulty])
    # The published terms are one evaluator's. For any other, the pull is towards no length effect.
    anchor_wins = expit(anchors @ (_ANCHOR_TERMS * (hardness is not None)))
    # As in `stats.over_prompts`, the draws add half a loss and half a win, here at equal lengths.
    halves = [[1, 0, difficulty.mean()]] * 2
    x, y = np.vstack([features, anchors, halves]), np.concatenate([wins, anchor_wins, [0, 1]])

    def rate(prompts: np.ndarray, ends: np.ndarray) -> float:
        weights = np.concatenate([prompts, _ANCHOR_WEIGHT * prompts, ends])
        terms = minimize(_loss, np.zeros(3), (x, y, weights), jac=True).x
        return float(np.average(expit(terms[0] + terms[2] * difficulty), weights=prompts))

    draws = list(map(rate, *stats.prompt_weights(np.arange(count), _REFITS)))
    return stats.from_draws(rate(np.ones(count), np.zeros(2)), np.array(draws), count)


def _loss(
    terms: np.ndarray, x: np.ndarray, y: np.ndarray, w: np.ndarray
) -> tuple[float, np.ndarray]:
    logits = x @ terms
    value = w @ (np.logaddexp(0, logits) - y * logits) + _RIDGE * terms @ terms / 2
    return float(value), (w * (expit(logits) - y)) @ x + _RIDGE * terms
