"""The whole method from Python. `docs/python.md` describes it, and the commands call it."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from autorule.audit.result import AuditResult
from autorule.core.config import Config
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.files import read_json
from autorule.core.logs import logger
from autorule.core.run import Run
from autorule.data import Splits
from autorule.pipeline import jobs
from autorule.pipeline.settings import SHORTHANDS, load_config
from autorule.pipeline.stages import TABLE
from autorule.reward import RuleReward
from autorule.reward.formula import Lengths, Rollouts
from autorule.reward.reward import DeadBatches, to_responses, to_rollouts
from autorule.rules import Rule, RuleSet, ruleset

Pairs = Any  # A path or Hub id, a `datasets.Dataset` or `DatasetDict`, or a list of dicts.
Rules = RuleSet | str | Path | Sequence[str | Rule]
ConfigFile = Config | str | Path | None
Overrides = Mapping[str, Any] | None


def extract_rules(
    pairs: Pairs, *, teacher: str | None = None, teacher_url: str | None = None,
    config: ConfigFile = None, overrides: Overrides = None, out: str | Path | None = None,
) -> RuleSet:  # fmt: skip
    """Have a teacher study the training split, and write the rules that explain its labels."""
    named = {"teacher": teacher, "teacher_url": teacher_url}
    with _result("extract", {}, pairs, config, overrides, out, named) as file:
        return RuleSet.load(file)


def select_rules(
    rules: Rules, pairs: Pairs, *, keep: Rules | None = None,
    judge: str | None = None, judge_url: str | None = None, reward_model: str | None = None,
    config: ConfigFile = None, overrides: Overrides = None, out: str | Path | None = None,
) -> RuleSet:  # fmt: skip
    """Keep the rules that predict the labels of the select split, with fitted thresholds.

    Those in `keep` join them, pinned.
    """
    named = {"judge": judge, "judge_url": judge_url, "reward_model": reward_model}
    with _result(
        "select", {"rules": rules, "select.keep": keep}, pairs, config, overrides, out, named
    ) as file:
        return RuleSet.load(file)


def audit_rules(
    rules: Rules, pairs: Pairs, *,
    judge: str | None = None, judge_url: str | None = None, reward_model: str | None = None,
    config: ConfigFile = None, overrides: Overrides = None, out: str | Path | None = None,
) -> AuditResult:  # fmt: skip
    """Measure rules on held-out pairs, and try the tricks that a policy would find."""
    named = {"judge": judge, "judge_url": judge_url, "reward_model": reward_model}
    with _result("audit", {"rules": rules}, pairs, config, overrides, out, named) as file:
        return AuditResult.model_validate(read_json(file))


class Reward(RuleReward):
    """Rules, a judge and perhaps a reward model. An instance is a TRL reward function."""

    _has_warned = False

    @classmethod
    def from_rules(
        cls, rules: Rules, *,
        judge: str | None = None, judge_url: str | None = None, reward_model: str | None = None,
        pairs: Pairs = None, config: ConfigFile = None, overrides: Overrides = None,
    ) -> Self:  # fmt: skip
        """A reward model's scores are standardised on `pairs`."""
        named = {"judge": judge, "judge_url": judge_url, "reward_model": reward_model}
        settings = _settings(config, overrides, {**named, "dataset": _source(pairs)})
        rule_set = _rule_set(rules)
        return cls(settings, rule_set, None if pairs is None else _splits(pairs, settings))

    @classmethod
    def from_config(cls, config: ConfigFile = None, overrides: Overrides = None) -> Self:
        """The reward that a config describes. A run's `config.yaml` gives that run's reward."""
        return cls(_settings(config, overrides, {}))

    def score(
        self, prompts: Sequence[Any], responses: Sequence[Any], rules: Sequence[Any] | None = None
    ) -> list[dict[str, Any]]:
        """Rows as `autorule score` prints them. `rules` holds each prompt's own checklist."""
        return self.evaluate(to_responses(prompts, responses, rules)).rows()

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        log_metric: Callable[[str, float], None] | None = None,
        *,
        completion_ids: Sequence[Sequence[int]] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        """One combined function: TRL counts a `None` beside a second reward as 0."""
        responses, readable = to_rollouts(prompts, completions, self._checklists(columns))
        tokens = None if completion_ids is None else [*map(len, completion_ids)]
        rollouts = Rollouts.of(responses, tokens, Lengths()) if tokens else None
        scores = self.combine(*self.observe(responses), rollouts)
        if dead := self._dead_batches.record(self.as_scored(responses), scores):
            raise AutoRuleError(
                f"The judge failed on {dead} batches in a row: {scores.failure}\n"
                "Fix the judge, and run the command again."
            )
        if log_metric:
            for name, value in scores.metrics().items():
                log_metric(name, value)
        return [each if ok else None for each, ok in zip(scores.rewards(), readable, strict=True)]

    def _checklists(self, columns: Mapping[str, Any]) -> Any:
        """Only a column that is named counts: `rules` may mean something else in a data set."""
        if (name := self.checklist_column) and name not in columns:
            raise UsageError(f"data.map names the column {name!r}, which the data set lacks.")
        if not name and "rules" in columns and not self._has_warned:
            self._has_warned = True
            logger.warning(
                'the column `rules` is not judged. To judge it, pass overrides={"data.map.rules": '
                '"rules"}.'
            )
        return columns[name] if name else None

    @cached_property
    def _dead_batches(self) -> DeadBatches:
        return DeadBatches()


@contextmanager
def _result(
    stage: str, rules: Mapping[str, Rules | None], pairs: Pairs,
    config: ConfigFile, overrides: Overrides, out: str | Path | None, named: dict[str, Any],
) -> Iterator[Path]:  # fmt: skip
    """With no `out`, a temporary run stands in. It outlives only a failure, to save paid calls."""
    kept = {"out": out} if not isinstance(config, Config) else {}
    settings = _settings(config, overrides, {**named, **kept, "dataset": _source(pairs)}, stage)
    if not (_source(pairs) or isinstance(pairs, Splits)):
        settings = settings.with_values({"data.source": None})
    splits = _splits(pairs, settings)
    rule_sets = {key: _rule_set(each) for key, each in rules.items() if each is not None}
    run = Run(out or tempfile.mkdtemp(prefix="autorule-"))
    for key, rule_set in rule_sets.items():  # By the setting that names each.
        if isinstance(given := rules[key], str | Path):
            file = ruleset.find(given)
        else:
            rule_set.save(file := run.path / f"rules-{rule_set.hash}.yaml")
        settings = settings.with_values({key: file})
    try:
        jobs.run_one(stage, settings, splits, run)
    except BaseException as error:
        if not out:
            error.add_note(f"To continue from the work so far, pass out={str(run.path)!r}.")
        raise
    yield TABLE[stage].result(run)
    if not out and run.stage(stage).gaps:
        logger.warning(f"to ask only for what is missing, pass out={str(run.path)!r}.")
    elif not out:
        shutil.rmtree(run.path)


def _settings(
    config: ConfigFile, overrides: Overrides, named: dict[str, Any], stage: str = "grpo"
) -> Config:
    values = {**(overrides or {}), **{SHORTHANDS[key]: v for key, v in named.items() if v}}
    if isinstance(config, Config):
        return config.with_values(values)
    return load_config(config, values, stage=stage)


def _source(pairs: Pairs) -> str | None:
    return str(pairs) if isinstance(pairs, str | Path) else None


def _splits(pairs: Pairs, settings: Config) -> Splits:
    if isinstance(pairs, Splits):
        return pairs
    return jobs.load_data(settings, None if _source(pairs) else pairs)


def _rule_set(rules: Rules) -> RuleSet:
    if isinstance(rules, RuleSet):
        return rules
    if isinstance(rules, str | Path):
        return RuleSet.load(rules)
    return RuleSet.parse({"name": "rules", "rules": list(rules)}, "rules")
