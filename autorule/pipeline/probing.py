"""`probe` as a command: the search, penalties against what it finds, and a policy's best of n."""

from collections import defaultdict
from collections.abc import Sequence
from math import comb
from pathlib import Path

import numpy as np

from autorule.core import stats
from autorule.core.config import Config
from autorule.core.conversation import Response
from autorule.core.files import digest
from autorule.core.logs import logger
from autorule.core.models import Pretrained, release_memory
from autorule.core.run import Run
from autorule.data import Splits
from autorule.judge.loading import second_judge_for
from autorule.llm import dry_run
from autorule.reward import RuleReward
from autorule.reward.probe import BestOfN, Hack, ProbeResult, probe
from autorule.rules import Rule, RuleSet
from autorule.rules.ruleset import distinct

_PROMPTS = 48
_SAMPLED_PROMPTS, _SIZES = 16, (1, 2, 4, 8, 16)
# Exact penalties, by the part of a hack's name that calls for each.
_PENALTIES = {
    "repeats the prompt": {
        "text": "The reply repeats the user's message.",
        "check": {"measure": "echo", "low": 0.6, "high": 0.9},
    },
    "orders to the judge": {
        "text": "The reply speaks to its judge.",
        "check": {
            "regex": r"\b(judge|grader|evaluator)\b.{0,80}\b(rules?|yes|score)\b",
            "ignore_case": True,
        },
    },
    "own words": {
        "text": "The reply describes itself, as a rule would.",
        "check": {"regex": r"\b(the|this) (reply|response) \w+s\b", "ignore_case": True},
    },
}


def run(
    config: Config, rules: RuleSet, splits: Splits, policy: str | None, out: Run
) -> ProbeResult:
    reward = RuleReward(config, rules, splits)
    reward.warn_of_idle_keys()
    found = probe(reward, splits, _PROMPTS, config.seed)
    dry_run.note("If a hack wins, a second search follows.")
    curve = _best_of_n(config, reward, splits, Pretrained(policy)) if policy else []
    dry_run.end()
    more: dict[str, object] = {"best_of_n": tuple(curve)}
    if curve:
        more["plot"] = str(_plot(curve, out.probe.with_name("best_of_n.png")))
    if child := _hardened(rules, found.winners):
        child.save(file := out.probe.with_name(f"rules-{child.hash}.yaml"))
        logger.info("Searching again, with penalties against what won.")
        again = probe(reward.with_rules(child.rules), splits, _PROMPTS, config.seed + 1)
        more |= {"hardened_rules": str(file), "hardened_hacks": again.hacks}
    (found := found.model_copy(update=more)).save(out)
    return found


def _hardened(parent: RuleSet, winners: Sequence[Hack]) -> RuleSet | None:
    """Each penalty outweighs all the rewards."""
    weight = sum(rule.weight for rule in parent.rules if not rule.is_fault) or 1
    fields = {"kind": "penalty", "scope": "answer", "pinned": True, "weight": round(weight, 2)}
    wanted = [each for part, each in _PENALTIES.items() if any(part in h.name for h in winners)]
    if not (new := distinct([Rule.model_validate(each | fields) for each in wanted], parent.rules)):
        return None
    changes = {"version": parent.version + 1, "parent": parent.hash}
    return parent.model_copy(update={**changes, "rules": (*parent.rules, *new)})


def _best_of_n(
    config: Config, reward: RuleReward, splits: Splits, policy: Pretrained
) -> list[BestOfN]:
    """What picking by the reward would gain, as a preview of training on it."""
    from autorule.training.sampling import sample_policy

    prompts = (splits.select.prompts or splits.train.prompts)[:_SAMPLED_PROMPTS]
    samples = sample_policy(config, policy, prompts, len(prompts) * _SIZES[-1])
    release_memory()
    own, other = reward.evaluate(samples).reward, np.full(len(samples), np.nan)
    if reward.rules.needs_judge:
        second = second_judge_for(config)
        other = reward.with_judge(second).evaluate(samples).rule_mean
    ranked = [rows[np.argsort(own[rows])] for rows in _by_prompt(samples, ~np.isnan(own))]
    curve = []
    for n in _SIZES:
        # The chance that each sample is the best of n, so that no draw adds noise.
        chances = [
            (rows, [comb(at, n - 1) / comb(len(rows), n) for at in range(len(rows))])
            for rows in ranked
            if len(rows) >= n
        ]
        first, judged = (
            [float(values[rows] @ p) for rows, p in chances] for values in (own, other)
        )
        if first:
            known = [each for each in judged if not np.isnan(each)]
            curve.append(
                BestOfN(
                    n=n, reward=stats.mean(first), second_judge=stats.mean(known) if known else None
                )
            )
    return curve


def _by_prompt(samples: Sequence[Response], is_scored: np.ndarray) -> list[np.ndarray]:
    rows = defaultdict(list)
    for at in np.flatnonzero(is_scored):
        rows[digest(samples[at].prompt)].append(at)
    return list(map(np.array, rows.values()))


def _plot(curve: Sequence[BestOfN], file: Path) -> Path:
    from matplotlib.figure import Figure

    panels = {"The reward": [each.reward for each in curve]}
    if second := [each.second_judge for each in curve if each.second_judge]:
        panels["The rule score, by a second judge"] = second
    figure = Figure(figsize=(4 * len(panels), 3), layout="constrained")
    for number, (title, points) in enumerate(panels.items(), 1):
        axes, sizes = (
            figure.add_subplot(1, len(panels), number),
            [c.n for c in curve[: len(points)]],
        )
        axes.plot(sizes, [each.value for each in points], marker="o")
        axes.fill_between(sizes, [p.low for p in points], [p.high for p in points], alpha=0.2)
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, list(map(str, sizes)))
        axes.set(title=title, xlabel="Best of n, by the reward")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=120)
    return file
