"""The reward's parts, loaded from a config: rules, a judge, and perhaps a reward model with the
scale of its scores.
"""

import copy
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, chain, islice, pairwise
from operator import or_
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from autorule.core.config import Config, JudgeConfig, RewardModelConfig
from autorule.core.conversation import Response, as_scored
from autorule.core.errors import TEMPORARY, AutoRuleError, UsageError
from autorule.core.files import digest, read_versioned, write_json
from autorule.core.hardware import Detect
from autorule.core.logs import logger, progress
from autorule.core.models import Pretrained, is_same_model
from autorule.core.resources import Template
from autorule.core.run import Fingerprint, Run
from autorule.data import PreferencePair, Splits, load_splits, to_response
from autorule.judge import RuleJudge, Verdicts, judge_identity, judge_settings, load_judge
from autorule.judge.cache import VerdictCache
from autorule.judge.loading import local_source, student_of
from autorule.llm import budget, dry_run
from autorule.reward import formula
from autorule.reward.form import FormMeter
from autorule.reward.formula import Scores
from autorule.reward.policy import PolicyReader
from autorule.rules import Rule, RuleSet, checks, named_rules

FORMAT = 1

_MIN_PAIRS = 4

_GROUPS_A_BATCH = 64
_LOADED = ("judge", "_checklist_judge", "model")


class Scorer(Protocol):
    """A reward model, in this process or served."""

    def score(self, responses: Sequence[Response]) -> np.ndarray: ...

    def read(self, responses: Sequence[Response]) -> tuple[np.ndarray, list[bool]]:
        """The scores, and whether each response was cut to fit."""
        ...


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
        quantiles = tuple(np.percentile(chosen, range(101)).tolist())
        return replace(cls.of(np.concatenate([chosen, rejected])), chosen_quantiles=quantiles)

    @classmethod
    def of(cls, scores: np.ndarray) -> "Calibration":
        if not scores.std() > 0:
            raise AutoRuleError(
                "The reward model's scores are all equal, or some are missing. Check its server, "
                "train it with a lower rm.trainer.learning_rate, or name another."
            )
        return cls(float(scores.mean()), float(scores.std()))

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


class Shortfall:
    """What a command's output lacks, since a judge or reward model failed."""

    def __init__(self) -> None:
        self.failures: Counter[str] = Counter()
        self.replies = self.unscored = self.shortened = 0

    @property
    def had_outage(self) -> bool:
        return any(reason.endswith(TEMPORARY) for reason in self.failures)

    def noted(self, scores: Scores) -> Scores:
        self.failures += scores.verdicts.failures
        if lost := int((np.isnan(scores.reward) & ~np.isnan(scores.rule_mean)).sum()):
            self.failures[f"the reward model gave no score{TEMPORARY}"] += lost
        self.replies += len(scores.reward)
        self.unscored += int(np.isnan(scores.reward).sum())
        self.shortened += sum(scores.verdicts.shortened)
        return scores

    def check(self, has_gaps: bool) -> None:
        """After the last row. `has_gaps` if the output cannot be used as it is."""
        if self.shortened:
            logger.warning(f"{self.shortened} conversations were shortened to fit a model.")
        for reason, count in self.failures.most_common(3):
            logger.warning(f"{count} verdicts are missing: {reason}")
        if self.replies and self.unscored == self.replies:
            problem = "No row could be scored"
        elif has_gaps:
            problem = (
                f"The output is incomplete: {self.unscored} of {self.replies} replies have no score"
            )
        else:
            return
        raise AutoRuleError(
            f"{problem}. Fix the failure above, and run the same command again. "
            + budget.current().how_to_go_on
        )


class RuleReward:
    """`observe` asks the models, and `combine` applies the formula."""

    def __init__(
        self, config: Config, rules: RuleSet | None = None, splits: Splits | None = None
    ) -> None:
        """`rules` and `splits` stand in for those that the config names."""
        self.rules = rules or named_rules(config)
        self.judge_seconds = 0.0
        self._config, self._budget = config, budget.current()
        self._take_judge(config.judge, config)
        self.checklist_column = config.data.map.get("rules")
        if problem := fitted_elsewhere(self.rules, config):
            logger.warning(problem)
        self.model, calibration = _load_reward_model(config, splits)
        self.calibration = calibration
        floor = config.reward.floor if self.model else None
        floor = None if floor is None else calibration.chosen_quantile(floor)
        self._scale = formula.Scale(calibration.mean, calibration.std, floor)
        self.policy = PolicyReader(config)
        self.form = FormMeter(config, splits, self.policy)

    def _take_judge(self, settings: JudgeConfig, config: Config) -> None:
        self.judge = load_judge(settings, config.hardware, self.rules.rules)
        is_general = self.judge.back_end and not student_of(settings)
        self._checklist_judge = self.judge if is_general else RuleJudge(None)
        self._judge_settings = settings

    def __getstate__(self) -> dict[str, Any]:
        """For another process, which loads the models itself. What was measured goes along."""
        state = {name: each for name, each in vars(self).items() if name not in _LOADED}
        settings = self._judge_settings
        if self.judge.back_end and not (settings.model or settings.url):
            # The default judge depends on the device, and that process may see no GPU.
            named = {"model": local_source(settings, self._config.hardware).name}
            state["_judge_settings"] = settings.model_copy(update=named)
        return state | {"functions": checks.functions_of(rule.check for rule in self.rules.rules)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        checks.functions.update(state.pop("functions"))
        vars(self).update(state)
        with budget.keeping_to(self._budget):
            self._take_judge(self._judge_settings, self._config)
            self.model = _open_reward_model(self._config)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def with_judge(self, settings: JudgeConfig) -> Self:
        """Another judge, for the rows' own rules too. The thresholds were fitted to the first."""
        other = self.with_rules([rule.unfitted for rule in self.rules.rules])
        other._take_judge(settings, self._config)
        return other

    def with_rules(self, rules: Sequence[Rule]) -> Self:
        """The same judge and reward model, for other rules."""
        other = copy.copy(self)
        other.rules = self.rules.model_copy(update={"rules": tuple(rules)})
        return other

    def evaluate(self, responses: Sequence[Response]) -> Scores:
        """The whole reward, on every route. A term that cannot apply is refused before any call."""
        form = self.form.measure(responses)
        return self.combine(*self.observe(responses), form)

    def warn_of_idle_keys(self) -> None:
        """For a route that gives the whole reward: say what its settings name in vain."""
        if self._config.reward.floor is not None and not self.model:
            logger.warning("reward.floor has no effect without a reward model.")
        if retired := self._config.retired:
            logger.warning(
                f"these keys are retired, and no part of the reward: {', '.join(retired)}."
            )

    def evaluate_groups(
        self, groups: Iterable[Sequence[Response]], label: str, tally: Shortfall
    ) -> Iterator[tuple[Scores, slice]]:
        """For each group, the scores of its batch, and its place among them."""
        waiting = iter(progress(groups, label))
        while batch := list(islice(waiting, _GROUPS_A_BATCH)):
            scores = tally.noted(self.evaluate([each for group in batch for each in group]))
            ends = pairwise(accumulate(map(len, batch), initial=0))
            yield from ((scores, slice(start, end)) for start, end in ends)

    def as_scored(self, responses: Sequence[Response]) -> list[Response]:
        return as_scored(responses, self._config.reward.include_thinking)

    def observe(self, responses: Sequence[Response]) -> tuple[Verdicts, np.ndarray | None]:
        """The costly part: the verdicts, and the reward model's raw scores."""
        if any(r.covers != "answer" for r in chain(self.rules.rules, *by_checklist(responses))):
            responses = list(map(self.policy.settled, responses))
        responses = self.as_scored(responses)
        if self.model is None:
            return self._timed_verdicts(responses), None
        # In this process, both would want the same processor.
        if not self.judge.is_remote or dry_run.current():
            verdicts, (raw, cuts) = self._timed_verdicts(responses), self.model.read(responses)
        else:
            with ThreadPoolExecutor(1) as pool:
                reading = pool.submit(copy_context().run, self.model.read, responses)
                verdicts, (raw, cuts) = self._timed_verdicts(responses), reading.result()
        verdicts.shortened = list(map(or_, verdicts.shortened, cuts))
        return verdicts, raw

    def combine(
        self, verdicts: Verdicts, raw: np.ndarray | None, form: formula.Form | None = None
    ) -> Scores:
        """Without `form`, it measures rules on pairs, and shows no reward that lacks a term."""
        settings, has_terms = self._config.reward, self.form.has_terms
        scores = formula.reward(verdicts, raw, form or formula.Form(), self._scale, settings)
        return replace(scores, shows_reward=bool(form) if has_terms else raw is not None)

    def _timed_verdicts(self, responses: Sequence[Response]) -> Verdicts:
        start = time.perf_counter()
        verdicts, groups = self.judge.judge(responses, self.rules.rules), by_checklist(responses)
        jobs = [([responses[at] for at in rows], own) for own, rows in groups.items()]
        judged = self._judge_for([*chain(*groups)]).judge_each(jobs) if jobs else []
        for own, rows in zip(judged, groups.values(), strict=True):
            for number, at in enumerate(rows):
                verdicts.checklists[at] = own.row(number)
                verdicts.shortened[at] |= own.shortened[number]
        self.judge_seconds += time.perf_counter() - start
        return verdicts

    def _judge_for(self, checklist: Sequence[Rule]) -> RuleJudge:
        """The shared rules may need no model, or have a distilled one that knows only them."""
        if not self._checklist_judge.back_end:
            settings = self._judge_settings.fallback or self._judge_settings
            with budget.keeping_to(self._budget):
                self._checklist_judge = load_judge(settings, self._config.hardware, checklist)
        return self._checklist_judge


def by_checklist(responses: Sequence[Response]) -> dict[tuple[Rule, ...], list[int]]:
    rows = defaultdict(list)
    for at, response in enumerate(responses):
        if response.checklist:
            rows[response.checklist].append(at)
    return rows


def to_responses(
    prompts: Sequence[Any], replies: Sequence[Any], checklists: Sequence[Any] | None = None
) -> list[Response]:
    if isinstance(prompts, str) or isinstance(replies, str) or len(prompts) != len(replies):
        raise UsageError("Give a list of prompts, and a list with one response for each.")
    checklists = [None] * len(prompts) if checklists is None else checklists
    if isinstance(checklists, str | dict) or len(checklists) != len(prompts):
        raise UsageError("Give one list of rules for each prompt, with an empty one for none.")
    rows = enumerate(zip(prompts, replies, checklists, strict=True))
    return [to_response(prompt, reply, f"item {at}", own) for at, (prompt, reply, own) in rows]


def reward_model_source(config: Config) -> Pretrained | None:
    """The one that the config names, or else the one that its run trained."""
    if named := config.reward_model.model:
        return Pretrained(named, config.reward_model.revision)
    if config.out and config.rm.enabled and (folder := Run(config.out).stage("rm")).finished:
        return Pretrained(str(folder.model)) if folder.model.exists() else None
    return None


def load_scorer(
    source: Pretrained,
    settings: RewardModelConfig,
    hardware: Detect,
    cache: VerdictCache | None = None,
) -> Scorer:
    from autorule.reward.model import RewardModel, ServedRewardModel, Unloaded

    if settings.url:
        return ServedRewardModel(source, settings, cache)
    return Unloaded(source) if dry_run.current() else RewardModel(source, settings, hardware())


def saved_calibration(config: Config, source: Pretrained) -> Calibration | None:
    if config.out and (run := Run(config.out)).stage("rm").finished:
        measured = run.stage("rm").record()["models"].get("reward_model")
        if not config.reward_model.model or measured == source.identity:
            return Calibration.load(run.calibration)
    if (pack := Run.pack_of(config)) and pack.packed_calibration.is_file():
        packed = Config.load(pack.config).reward_model.model
        if source.location in (packed, os.path.abspath(pack.path / str(packed))):
            return Calibration.load(pack.packed_calibration)
    return None


def _open_reward_model(config: Config) -> Scorer | None:
    if not (source := reward_model_source(config)):
        return None
    return load_scorer(source, config.reward_model, config.hardware, VerdictCache.of(config.judge))


def _load_reward_model(config: Config, splits: Splits | None) -> tuple[Scorer | None, Calibration]:
    source, model = reward_model_source(config), _open_reward_model(config)
    if not (source and model):
        return None, Calibration()
    if saved := saved_calibration(config, source):
        return model, saved
    if not splits and config.data.source:
        splits = load_splits(config.data, config.seed)
    return model, Calibration.fit(model, splits, config.reward.include_thinking)


def reward_model_settings(config: Config) -> dict[str, Any]:
    """All that can change its scores, besides its identity."""
    named = config.reward_model
    thinking = {"include_thinking": True} if config.reward.include_thinking else {}
    return {"max_tokens": named.max_tokens, **named.outcome_settings(), **thinking}


def reward_fingerprint(config: Config, rules: RuleSet | None = None) -> Fingerprint:
    """All that decides a response's reward. Loads no weights."""
    rules = rules or named_rules(config)
    settings: dict[str, Any] = {"reward": config.reward.without_form_terms()}
    models = {}
    if any(rule.is_fault or rule.when for rule in rules.rules):
        settings["framing"] = {
            name: Template(f"judge/{name}").hash for name in ("fault", "condition")
        }
    if rules.needs_judge or "rules" in config.data.map:
        settings["judge"], models["judge"] = (
            judge_settings(config.judge),
            judge_identity(config.judge, config.hardware),
        )
    if source := reward_model_source(config):
        settings["reward_model"] = reward_model_settings(config)
        models["reward_model"] = source.identity
    return Fingerprint(settings, {"rules": rules.hash}, models, config.seed)


def fitted_elsewhere(rules: RuleSet, config: Config) -> str | None:
    """Why these rules' thresholds may not suit this judge."""
    fitted, settings = rules.selection, config.judge
    if not (fitted and fitted.judge and rules.needs_judge):
        return None
    if (student := student_of(settings)) and student.is_fitted_to(rules.rules):
        return None
    name = config.rules or rules.name
    fix = f"Its thresholds may not suit. To fit them again, run `autorule select --rules {name}`."
    if not is_same_model(judge := judge_identity(settings, config.hardware), fitted.judge):
        return f"{name} was fitted with the judge {fitted.judge}, not {judge}. {fix}"
    in_any_precision = (settings.model_copy(update={"int8": each}) for each in (False, True))
    if fitted.judge_settings not in {digest(judge_settings(each)) for each in in_any_precision}:
        return f"{name} was fitted with other judge settings or prompts. {fix}"
    return None
