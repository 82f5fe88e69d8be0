"""`explain`: its settings, and the stages that it runs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from autorule.audit.explanation import Explanation, ModelView, explain, explain_model
from autorule.core.config import Config, read_settings
from autorule.core.conversation import Response, as_scored
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.files import digest
from autorule.core.logs import logger
from autorule.core.models import Pretrained
from autorule.core.run import Run
from autorule.core.schema import overlay
from autorule.data import Splits, dataset_name, load_splits
from autorule.data.pairs import both_sides, group_numbers, position
from autorule.data.replies import read_candidates, read_replies
from autorule.judge.agreement import prompts_of
from autorule.judge.cache import VerdictCache
from autorule.llm import dry_run
from autorule.pipeline import jobs
from autorule.pipeline.refinement import has_teacher
from autorule.pipeline.stages import TABLE
from autorule.reward.evidence import margins
from autorule.reward.reward import load_scorer
from autorule.selection.discovery import Discovery
from autorule.selection.stage import NoRuleSurvivedError

_DEFAULTS = "explain.yaml"
_FEWEST_PAIRS = 10
_MODELS_PAIRS, _MODELS_TRAITS = 1500, 8


def with_defaults(config: Config) -> Config:
    own = config.model_dump(exclude_unset=True)
    defaults = read_settings(_DEFAULTS, {"device": config.device})
    if config.judge.url or config.judge.model:
        defaults.pop("judge", None)
    settled = Config.parse(overlay(defaults, own), _DEFAULTS)
    return settled.with_values({"select.discover": True})


def run(config: Config, rows: Any) -> Explanation:
    rows = list(rows) if isinstance(rows, Iterator) else rows
    if config.reward_model.model and (replies := _unlabelled(config, rows)):
        return _of_the_model_alone(config, replies)
    splits = jobs.load_data(config, rows)
    splits.require_pairs("An explanation")
    if not splits.test or len(splits.train) + len(splits.select) < _FEWEST_PAIRS:
        raise UsageError(
            f"{splits} That is too few to fit and test on. Add pairs or prompts. If all pairs have "
            "one prompt, name a column that groups them with --map group=COLUMN."
        )
    config = _with_folder(config, splits.name, splits.revision)
    folder = Run(str(config.out))
    names = ["select", "audit"]
    if has_teacher(config) and config.rules in (None, str(folder.extracted_rules)):
        names, config = ["extract", *names], config.with_values({"rules": folder.extracted_rules})
    if dry_run.current():
        _count_calls(names, config, splits, folder)
    try:
        jobs.run_stages(names, config, splits)
    except NoRuleSurvivedError as error:
        logger.info(str(error))
    fitted = (*splits.select.pairs, *splits.train.first(_MODELS_PAIRS).pairs)[:_MODELS_PAIRS]
    has_model = config.reward_model.model
    model = _view(config, both_sides(fitted), group_numbers(fitted)) if has_model else None
    return explain(config, splits, folder, model)


def _with_folder(config: Config, name: str, revision: str) -> Config:
    """With no `out`, only the same command continues it."""
    key = digest([config.changed(), revision])[:8]
    return config.with_values({"out": config.out or f"runs/explain-{name}-{key}"})


def _view(config: Config, responses: Sequence[Response], groups: np.ndarray) -> ModelView:
    """The same search again, with the model's picks as the labels."""
    logger.info("\nSearching for what the reward model prefers.")
    source = Pretrained.named(config.reward_model, "reward_model")
    scorer = load_scorer(
        source, config.reward_model, config.hardware, VerdictCache.of(config.judge)
    )
    responses = as_scored(responses, config.reward.include_thinking)
    lead = np.nan_to_num(margins(scorer.score(responses)))
    decided = np.flatnonzero(lead)
    picked = [
        responses[2 * at + side] for at in decided for side in ((0, 1) if lead[at] > 0 else (1, 0))
    ]
    if len(decided) < _FEWEST_PAIRS:
        raise AutoRuleError(
            "The reward model tells too few replies apart. Check it, or add replies."
        )
    settings = config.with_values({"select.max_rules": _MODELS_TRAITS})
    found = Discovery(settings, picked, groups[decided]).run()
    return ModelView(scorer.score, found.choice.kept, found.exact)


def _unlabelled(config: Config, rows: Any) -> list[Response]:
    """Rows of a prompt and one reply or several. Empty if the source holds pairs."""
    problem = None
    try:
        if load_splits(config.data, config.seed, for_training=False, rows=rows).has_pairs:
            return []
    except UsageError as error:
        problem = error
    source = str(config.data.source) if rows is None else rows
    with suppress(UsageError):
        return [
            r for row in read_candidates(source, config.data.map) for r in row.responses.values()
        ]
    with suppress(UsageError):
        return [each.response for each in read_replies(source, config.data.map)]
    raise problem or UsageError("There are prompts only. Give replies to them, or pairs.")


def _of_the_model_alone(config: Config, replies: list[Response]) -> Explanation:
    """Replies to one prompt are set side by side. A lone one meets another prompt's."""
    replies = sorted(replies, key=lambda each: position(each.prompt, config.seed))
    responses = replies[: min(len(replies) // 2, _MODELS_PAIRS) * 2]
    groups = prompts_of(responses[0::2], config.seed)
    name = dataset_name(config.data.source or "replies")
    config = _with_folder(config, name, digest([each.messages for each in responses]))
    cut = len(groups) * 2 // 3
    model = _view(config, responses[: 2 * cut], groups[:cut])
    dry_run.end()
    held = as_scored(responses[2 * cut :], config.reward.include_thinking)
    return explain_model(config, name, Run(str(config.out)), model, held, groups[cut:])


def _count_calls(names: list[str], config: Config, splits: Splits, folder: Run) -> None:
    for name in names:
        jobs.count_calls(name, config, splits, folder)
        if not folder.stage(name).finished:
            if name != "extract":
                break
            dry_run.note("The teacher's rules will join the race, and add to its calls.")
            config = config.with_values({"rules": None})
        elif name != "audit":
            config = config.with_values({"rules": TABLE[name].result(folder)})
    if config.reward_model.model:
        dry_run.note("The search for the reward model's traits adds up to as many calls again.")
    dry_run.end()
