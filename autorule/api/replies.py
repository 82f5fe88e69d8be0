"""The functions that judge replies and pairs, measure a judge, or distil one. They keep no run."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from autorule.api import arguments
from autorule.api.arguments import ConfigFile, Overrides, Pairs, Rows, Rules, Write, capped
from autorule.core.config import Config, parse_columns
from autorule.core.conversation import Response
from autorule.core.errors import UsageError
from autorule.core.logs import logger
from autorule.core.models import release_memory
from autorule.core.tables import Row, Table
from autorule.curation import inspection, scoring
from autorule.curation.review import Review, ReviewResult
from autorule.data.replies import read_candidates, read_replies
from autorule.judge import checking
from autorule.judge.labels import Labels
from autorule.llm import budget, dry_run
from autorule.pipeline import jobs
from autorule.reward.adapter import TrlReward
from autorule.reward.reward import to_responses
from autorule.rules import RuleSet

if TYPE_CHECKING:
    from autorule.judge.distillation import Distilled

T = TypeVar("T", bound=Table)
Columns = Mapping[str, str] | Sequence[str] | None  # As `--map`.


class Reward(TrlReward):
    """Rules, a judge and perhaps a reward model. An instance is a TRL reward function."""

    @classmethod
    def from_rules(
        cls, rules: Rules | None, *,
        judge: str | None = None, judge_url: str | None = None, reward_model: str | None = None,
        pairs: Pairs = None, config: ConfigFile = None, overrides: Overrides = None,
        max_calls: int | None = None, max_cost: float | None = None,
    ) -> Self:  # fmt: skip
        """`pairs` standardise a reward model's scores, and give the chosen replies' length."""
        settings = arguments.settings(
            config, overrides, pairs, judge=judge, judge_url=judge_url, reward_model=reward_model
        )
        rule_set = arguments.rule_set(rules, settings, bool(settings.reward_model.model))
        splits = None if pairs is None else jobs.load_data(settings, arguments.in_memory(pairs))
        with capped(max_calls, max_cost):
            reward = cls(settings, rule_set, splits)
        reward.warn_of_idle_keys()
        return reward

    @classmethod
    def from_config(
        cls, config: ConfigFile = None, overrides: Overrides = None, *,
        max_calls: int | None = None, max_cost: float | None = None,
    ) -> Self:  # fmt: skip
        """The reward that a config describes. A run's `config.yaml` gives that run's reward."""
        return cls.from_rules(
            None, config=config, overrides=overrides, max_calls=max_calls, max_cost=max_cost
        )

    def score(
        self, prompts: Sequence[Any], responses: Sequence[Any], rules: Sequence[Any] | None = None
    ) -> list[Row]:
        """Rows as `autorule score` prints them. `rules` holds each prompt's own checklist."""
        return self.evaluate(to_responses(prompts, responses, rules)).rows()


def inspect_pairs(
    pairs: Pairs = None, *, config: ConfigFile = None, overrides: Overrides = None
) -> inspection.Inspection:
    """The layout, counts, drops and lengths, and how much so many pairs can prove."""
    settings = arguments.settings(config, overrides, pairs)
    return inspection.inspect(arguments.all_splits(pairs, settings), settings.select)


def export_pairs(
    pairs: Pairs = None, *, split: str | None = None, write: Write = None,
    config: ConfigFile = None, overrides: Overrides = None,
) -> Table:  # fmt: skip
    """The usable rows, in TRL's conversational form."""
    splits = arguments.all_splits(pairs, arguments.settings(config, overrides, pairs))
    if not (parts := [part for name, part in splits.parts.items() if split in (None, name)]):
        raise UsageError(f"There is no split {split!r}. Choose from {', '.join(splits.parts)}.")
    logger.info(str(splits))
    return _filled(Table(write), inspection.exported(splits, parts))


def score_replies(
    rules: Rules | None = None, replies: Rows = (), *,
    judge: str | None = None, judge_url: str | None = None, reward_model: str | None = None,
    probabilities: bool = False, explain: bool = False, columns: Columns = None,
    write: Write = None, config: ConfigFile = None, overrides: Overrides = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> Table:  # fmt: skip
    """Each row of prompt and response, with its score and verdicts."""
    settings = arguments.settings(
        config, overrides, judge=judge, judge_url=judge_url, reward_model=reward_model
    )
    named = parse_columns(columns or {}, ["prompt", "system", "response", "rules"])
    rows = read_replies(arguments.source_of(replies), named, settings.data.map.get("rules"))
    with capped(max_calls, max_cost):
        reward = _reward(rules, settings, [each.response for each in rows])
        return _filled(Table(write), scoring.score(reward, settings, rows, probabilities, explain))


def rank_replies(
    rules: Rules | None = None, replies: Rows = (), *,
    judge: str | None = None, judge_url: str | None = None, reward_model: str | None = None,
    as_pairs: bool = False, min_margin: float = 0, probabilities: bool | None = None,
    columns: Columns = None, write: Write = None,
    config: ConfigFile = None, overrides: Overrides = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> Table:  # fmt: skip
    """Each row of prompt and responses, with its `scores` and `best`, or as a pair for DPO."""
    settings = arguments.settings(
        config, overrides, judge=judge, judge_url=judge_url, reward_model=reward_model
    )
    settings = _by_probability(settings, probabilities)
    if min_margin and not as_pairs:
        raise UsageError("--min-margin is for --pairs. Add that, or leave it out.")
    named = parse_columns(columns or {}, ["prompt", "system", "responses", "rules"])
    rows = read_candidates(arguments.source_of(replies), named, settings.data.map.get("rules"))
    responses = [each for row in rows for each in row.responses.values()]
    as_text = all(row.is_text for row in rows)
    with capped(max_calls, max_cost):
        ranked = scoring.rank(_reward(rules, settings, responses), rows, as_pairs)
        made = (each.pair(min_margin, as_text) if as_pairs else each.row() for each in ranked)
        table = _filled(Table(write), filter(None, made))
    logger.info(f"Ranked {len(responses):,} replies to {len(rows):,} prompts.")
    if as_pairs:
        ties = len(rows) - table.count
        logger.info(f"Wrote {table.count:,} pairs. {ties:,} prompts had only ties.")
    return table


def review_pairs(
    rules: Rules | None = None, pairs: Pairs = None, *,
    judge: str | None = None, judge_url: str | None = None,
    keep: str | Collection[str] = (), relabel: bool = False, min_margin: float = 0,
    by: str | Sequence[str] = (), probabilities: bool | None = None, write: Write = None,
    config: ConfigFile = None, overrides: Overrides = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> ReviewResult:  # fmt: skip
    """Each row with its margin by the rules, the likeliest wrong labels first."""
    settings = arguments.settings(config, overrides, pairs, judge=judge, judge_url=judge_url)
    settings = _by_probability(settings, probabilities)
    kept, groups = ([each] if isinstance(each, str) else [*each] for each in (keep, by))
    for unknown in set(kept) - {"agree", "disagree", "tied"}:
        raise UsageError(f"`keep` takes agree, disagree or tied, not {unknown!r}.")
    splits = arguments.all_splits(pairs, settings)
    rule_set = arguments.rule_set(rules, settings, bool(splits.checklist_inputs))
    review = Review(settings, rule_set, splits, min_margin, groups)
    with capped(max_calls, max_cost):
        result = ReviewResult(write, whole=review.whole, groups=review.groups)
        return _filled(result, review.rows(kept, relabel))


def check_judge(
    rules: Rules | None = None, labels: Rows = (), *,
    judge: str | None = None, judge_url: str | None = None,
    config: ConfigFile = None, overrides: Overrides = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> checking.JudgeCheck:  # fmt: skip
    """Measure a judge against labels: what to trust, what to calibrate, and what it costs."""
    settings = arguments.settings(config, overrides, judge=judge, judge_url=judge_url)
    known = Labels.read(arguments.source_of(labels), arguments.rule_set(rules, settings))
    with capped(max_calls, max_cost):
        if is_capped := budget.current().is_capped:  # Or a rerun could never get further.
            logger.info("Under a cap, saved verdicts are used, so the time may be too low.")
        check = checking.measure(settings, known.measurable(), is_timed=not is_capped)
    release_memory()
    dry_run.end()
    return check


def calibrate_judge(
    rules: Rules | None = None, labels: Rows = (), *,
    judge: str | None = None, judge_url: str | None = None,
    config: ConfigFile = None, overrides: Overrides = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> tuple[RuleSet, checking.JudgeCheck]:  # fmt: skip
    """A child of the rules, with thresholds fitted to the labels, and the check behind them."""
    settings = arguments.settings(config, overrides, judge=judge, judge_url=judge_url)
    parent = arguments.rule_set(rules, settings)
    known = Labels.read(arguments.source_of(labels), parent)
    with capped(max_calls, max_cost):
        calibrated = checking.calibrate(settings, parent, known)
    dry_run.end()
    return calibrated


def distill_judge(
    rules: Rules | None = None, labels: Rows = None, *, out: str | Path, replies: Rows = None,
    judge: str | None = None, judge_url: str | None = None, base: str | None = None,
    config: ConfigFile = None, overrides: Overrides = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> "Distilled":  # fmt: skip
    """Train a one-pass judge on `labels`, on a judge's verdicts about `replies`, or on both."""
    settings = arguments.settings(config, overrides, judge=judge, judge_url=judge_url, base=base)
    labels = settings.distill.labels if labels is None else labels
    if replies is None and (judge or judge_url or labels is None):
        raise UsageError(
            "Give --labels, or --input with replies for the --judge to label, or both."
        )
    if (out := Path(out)).exists() and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"{out} is in use. Give --out a new or empty folder.")
    unlabelled = [] if replies is None else _responses(replies)
    rule_set = arguments.rule_set(rules, settings)
    known = None if labels is None else Labels.read(arguments.source_of(labels), rule_set)

    from autorule.judge.distillation import distil

    with capped(max_calls, max_cost):
        return distil(settings, rule_set, known, unlabelled, out)


def compare_layouts(
    rules: Rules = "general", replies: Rows = (), *,
    judge: str | None = None, judge_url: str | None = None,
    config: ConfigFile = None, overrides: Overrides = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> Row:  # fmt: skip
    """How well a judge's verdicts agree between the fast prompt layout and the paper's."""
    settings = arguments.settings(config, overrides, judge=judge, judge_url=judge_url)
    responses, rule_set = _responses(replies), arguments.rule_set(rules, settings)
    with capped(max_calls, max_cost):
        found = checking.compare_layouts(
            settings.judge, settings.hardware, responses, rule_set.rules
        )
    dry_run.end()
    return found


def _by_probability(config: Config, asked: bool | None) -> Config:
    """Verdicts tie too often to order replies, so probabilities count unless a setting says no."""
    if asked is None and "probabilities" in config.reward.model_fields_set:
        return config
    return config.with_values({"reward.probabilities": asked is not False})


def _responses(replies: Rows) -> list[Response]:
    return [each.response for each in read_replies(arguments.source_of(replies), {})]


def _reward(rules: Rules | None, config: Config, responses: Sequence[Response]) -> Reward:
    has_more = any(each.checklist for each in responses) or bool(config.reward_model.model)
    shared = arguments.rule_set(rules, config, has_more)
    reward = Reward(config, shared)
    reward.warn_of_idle_keys()
    return reward


def _filled(table: T, rows: Iterable[Row]) -> T:
    is_real = not dry_run.current()
    for row in rows:
        if is_real:
            table.add(row)
    dry_run.end()
    return table
