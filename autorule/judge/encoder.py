"""Fit an encoder and its heads: a linear probe first, then fine-tuning from there (LP-FT).

Heads that start at random would wreck the pretrained features before a few hundred labels could
steer them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from transformers import get_linear_schedule_with_warmup

from autorule.core.config import DistillConfig
from autorule.core.errors import AutoRuleError
from autorule.core.hardware import Hardware
from autorule.core.logs import progress
from autorule.judge.backends.distilled import Reader, Reading

_BATCH_ROWS = 8
_HEAD_RATE = 2e-4
_PROBE_FREEDOM = 3  # scikit-learn's C, times the number of features.
_SUREST = 0.999


@dataclass(frozen=True)
class TrainingSet:
    readings: Sequence[Reading]
    targets: np.ndarray  # Readings x rules, from 0 to 1. A rule is met above a half.
    weights: np.ndarray  # 0 where nothing is known.
    is_balanced: np.ndarray  # For each rule: do the weights make its classes equal?


class Fitter:
    def __init__(self, model: Any, reader: Reader, hardware: Hardware, seed: int) -> None:
        self._model, self._reader = model.to(hardware.torch_device).eval(), reader  # No dropout.
        self._hardware, self._random = hardware, np.random.default_rng(seed)

    def fit(self, examples: TrainingSet, settings: DistillConfig) -> None:
        """Leaves the model a stock classifier, whose logits divide replies at 0."""
        model = self._model
        heads, model.classifier = model.classifier, torch.nn.Identity()
        features = self.outputs(examples.readings, "probe")
        # A few of an encoder's features dwarf the rest, so the heads learn on standardised ones.
        mean, spread = features.mean(0), features.std(0) + 1e-6
        standardised = (features - mean) / spread
        _probe(heads, standardised.cpu().numpy(), examples)
        probed = heads(standardised).detach()
        self._fine_tune(heads, mean, spread, examples, settings)
        with torch.no_grad():
            heads.weight /= spread
            heads.bias -= heads.weight @ mean
            model.classifier = heads
            if settings.epochs and examples.is_balanced.any():
                self._restore_pass_rates(probed, examples)

    @torch.no_grad()
    def outputs(self, readings: Sequence[Reading], label: str) -> torch.Tensor:
        order = np.argsort([len(each) for each in readings])
        batches = _batches(order)
        found = [self._pooled(readings, rows) for rows in progress(batches, label, len(batches))]
        return torch.cat(found)[np.argsort(order)]

    def _fine_tune(
        self, heads: Any, mean: Any, spread: Any, examples: TrainingSet, settings: DistillConfig
    ) -> None:
        model = self._model
        model.get_input_embeddings().requires_grad_(False)  # Most of the weights, and rarely seen.
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        groups = [{"params": weights}, {"params": heads.parameters(), "lr": _HEAD_RATE}]
        optimizer = torch.optim.AdamW(groups, settings.learning_rate, fused=True)
        steps = [rows for _ in range(settings.epochs) for rows in self._epoch(examples.readings)]
        schedule = get_linear_schedule_with_warmup(optimizer, len(steps) // 10, len(steps))
        targets, importance = (
            torch.tensor(each, dtype=torch.float32, device=model.device)
            for each in (examples.targets, examples.weights / examples.weights.mean())
        )
        for rows in progress(steps, "fine-tune", len(steps)):
            logits = heads((self._pooled(examples.readings, rows) - mean) / spread)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, targets[rows], importance[rows]
            )
            if not math.isfinite(loss.item()):
                raise AutoRuleError("Fine-tuning diverged. Lower distill.learning_rate.")
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    def _restore_pass_rates(self, probed: torch.Tensor, examples: TrainingSet) -> None:
        """Once the training rows are learnt by heart, class weights stop protecting a rare class.

        The probe is too stiff for that, so each head is moved to pass as many rows as it did.
        """
        tuned = self.outputs(examples.readings, "thresholds")
        for rule in np.flatnonzero(examples.is_balanced):
            failed = (probed[:, rule] <= 0).float().mean()
            self._model.classifier.bias[rule] -= tuned[:, rule].quantile(failed)

    def _epoch(self, readings: Sequence[Reading]) -> list[np.ndarray]:
        """Shuffled batches of like lengths, so that little is padding."""
        lengths = np.array([len(each) for each in readings])
        batches = _batches(np.argsort(lengths * self._random.uniform(0.85, 1.15, len(lengths))))
        return [batches[at] for at in self._random.permutation(len(batches))]

    def _pooled(self, readings: Sequence[Reading], rows: np.ndarray) -> torch.Tensor:
        is_bf16 = self._hardware.dtype == "bfloat16"
        with torch.autocast(self._hardware.device, torch.bfloat16, enabled=is_bf16):
            return self._reader.pooled(self._model, [readings[row] for row in rows])


def _batches(order: np.ndarray) -> list[np.ndarray]:
    return [order[start : start + _BATCH_ROWS] for start in range(0, len(order), _BATCH_ROWS)]


@torch.no_grad()
def _probe(heads: Any, features: np.ndarray, examples: TrainingSet) -> None:
    """A soft target is a row that passes and one that fails, which share its weight."""
    twice, passes = np.vstack([features, features]), np.repeat([1, 0], len(features))
    targets = np.clip(examples.targets, 1 - _SUREST, _SUREST)
    for rule, (target, weight) in enumerate(zip(targets.T, examples.weights.T, strict=True)):
        fitted = LogisticRegression(C=_PROBE_FREEDOM / features.shape[1], max_iter=1000)
        fitted.fit(twice, passes, np.r_[weight * target, weight * (1 - target)])
        heads.weight[rule] = torch.from_numpy(fitted.coef_[0])
        heads.bias[rule] = float(fitted.intercept_[0])
