"""A logistic model of who wins a pair, and the choice of the rules that go into it.

A row holds the chosen reply's values less the rejected one's, so every label is 1. Length is
always in the model, and a candidate counts only for what it adds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, stats
from scipy.special import expit

_RIDGE, _CONTROL_RIDGE = 2.0, 0.1
_FOLDS, _REPEATS = 5, 2
_SWAPS = 1999
_LEAST_SCORE, _MOST_P = 2.0, 0.05
_COST_OF_A_RULE = 0.5  # In held-out log-likelihood, so that a tie goes to the shorter list.


class Tested(NamedTuple):
    scores: np.ndarray  # In standard deviations, with pairs taken as independent.
    p_values: np.ndarray  # Two-sided, with whole groups as the units.


@dataclass(frozen=True)
class Model:
    columns: np.ndarray  # Pairs x terms. The first `controls` are for length.
    controls: int
    groups: np.ndarray

    def adding(self, more: np.ndarray) -> "Model":
        return Model(np.column_stack([self.columns, more]), self.controls, self.groups)

    def on(self, rows: np.ndarray) -> "Model":
        return Model(self.columns[rows], self.controls, self.groups[rows])

    def weights(self) -> np.ndarray:
        x, weights = self.columns, np.zeros(self.columns.shape[1])
        ridge = np.where(np.arange(len(weights)) < self.controls, _CONTROL_RIDGE, _RIDGE)
        for _ in range(50):
            misses = expit(-x @ weights)
            curvature = (x.T * (misses * (1 - misses))) @ x + np.diag(ridge)
            weights += (step := np.linalg.solve(curvature, x.T @ misses - ridge * weights))
            if np.abs(step).max(initial=0) < 1e-4:
                break
        return weights

    def test(self, candidates: Any) -> Tested:
        """A score test of each column, on what the model's own terms leave of it."""
        by_group, explained, overlap, information = self._parts(sparse.csr_array(candidates))
        # Expanded, so that thousands of phrases stay sparse.
        total = by_group.sum(axis=0) - explained.sum(axis=0) @ overlap
        squares = by_group.power(2).sum(axis=0) + (
            (explained.T @ explained @ overlap) * overlap
        ).sum(0)
        squares -= 2 * ((by_group.T @ explained).T * overlap).sum(axis=0)
        count = max(2, len(explained))
        spread = np.sqrt(np.maximum(squares - total**2 / count, 1e-9) * count / (count - 1))
        is_new = information > 1e-3
        scores = np.where(is_new, total / np.sqrt(np.maximum(information, 1e-3)), 0)
        p_values = 2 * stats.t.sf(np.abs(total) / spread, count - 1)
        # Where the model already explains every pair, a tiny remainder can still look consistent.
        return Tested(scores, np.where(np.abs(scores) >= _LEAST_SCORE, p_values, 1))

    def test_together(self, candidates: np.ndarray, seed: int) -> float:
        """The p-value that none adds anything. It finds many small effects, and needs few groups.

        Were the labels noise, swapping the sides of all of a group's pairs would change nothing.
        """
        sparse_sums, explained, overlap, information = self._parts(sparse.csr_array(candidates))
        sums = (sparse_sums.toarray() - explained @ overlap)[:, information > 1e-3]
        if not (np.abs(self.test(candidates).scores) >= _LEAST_SCORE).any():
            return 1.0
        sums /= np.maximum(np.linalg.norm(sums, axis=0), 1e-9)
        rng, found = np.random.default_rng(seed), (sums.sum(axis=0) ** 2).sum()
        lucky = [((rng.choice([-1.0, 1.0], len(sums)) @ sums) ** 2).sum() for _ in range(_SWAPS)]
        return (1 + sum(each >= found - 1e-9 for each in lucky)) / (1 + _SWAPS)

    def _parts(self, candidates: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
        own, groups = self.columns, np.unique(self.groups, return_inverse=True)[1]
        misses = expit(-own @ self.weights())
        variance = misses * (1 - misses)
        summing = sparse.csr_array((misses, (groups, np.arange(len(groups)))))
        shared = (candidates.T @ (own * variance[:, None])).T
        overlap = np.linalg.solve((own.T * variance) @ own + 1e-8 * np.eye(own.shape[1]), shared)
        information = candidates.power(2).T @ variance - (shared * overlap).sum(axis=0)
        return summing @ candidates, summing @ own, overlap, information


def forward(model: Model, candidates: Any, phrases: int, most: int) -> list[int]:
    """Columns in turn, always the one that adds most.

    The last columns are `phrases`. The best of thousands is often luck, so a phrase ranks lower
    than its score says, and must pass a test that allows for all the others.
    """
    kept: list[int] = []
    by_column, by_row = sparse.csc_array(candidates), sparse.csr_array(candidates)
    written = by_row.shape[1] - phrases
    is_phrase = np.arange(by_row.shape[1]) >= written
    rivals = np.where(is_phrase, max(written, phrases), written)
    least = is_phrase * stats.norm.isf(_MOST_P / 2 / max(1, phrases))
    while len(kept) < most:
        found = model.adding(by_column[:, kept].toarray()).test(by_row)
        is_shown = (found.p_values <= _MOST_P) & (np.abs(found.scores) >= least)
        gains = np.where(is_shown, found.scores**2 - 4 * np.log(rivals), -np.inf)
        gains[kept] = -np.inf
        if not np.isfinite(gains).any():
            break
        kept.append(int(gains.argmax()))
    return kept


def cross_validated(model: Model, candidates: Any, phrases: int, most: int, seed: int) -> list[int]:
    """As many of `forward`'s as help on groups that had no part in choosing them."""
    if not (path := forward(model, candidates, phrases, most)):
        return []
    losses, candidates = np.zeros(len(path) + 1), sparse.csr_array(candidates)
    rng, groups = np.random.default_rng(seed), np.unique(model.groups, return_inverse=True)[1]
    for _ in range(_REPEATS):
        folds = rng.permutation(groups.max() + 1)[groups] % _FOLDS
        for is_held in (folds == fold for fold in np.unique(folds) if folds.any()):
            kept = forward(model.on(~is_held), candidates[~is_held], phrases, len(path))
            chosen = candidates[:, kept].toarray()
            for count in range(len(losses)):
                whole = model.adding(chosen[:, :count])
                logits = whole.columns[is_held] @ whole.on(~is_held).weights()
                losses[count] += np.logaddexp(0, -logits).sum() / _REPEATS
    return path[: max(1, int((losses + _COST_OF_A_RULE * np.arange(len(losses))).argmin()))]


def best_corrected(p_values: Sequence[float] | np.ndarray, tried: int) -> float:
    """By Bonferroni, which holds however the candidates were raced."""
    return float(min(1, np.min(p_values, initial=1) * max(1, tried)))
