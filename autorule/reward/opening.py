"""From a config to the reward's parts, and to a record of what they are."""

from typing import Any

from autorule.config import Config
from autorule.console import warn
from autorule.data import load_splits
from autorule.errors import UsageError
from autorule.files import digest
from autorule.judge import judge_identity, judge_settings
from autorule.models import Pretrained
from autorule.reward.calibration import Calibration, Scorer
from autorule.rules import RuleSet
from autorule.run import Recipe, Run


def named_rules(config: Config) -> RuleSet:
    if config.rules is None:
        raise UsageError("No rule file is named. Pass --rules, or set `rules` in the config.")
    return RuleSet.load(config.rules)


def reward_model_source(config: Config) -> Pretrained | None:
    """The one that the config names, or else the one that its run trained."""
    if named := config.reward_model.model:
        return Pretrained(named, config.reward_model.revision)
    if config.out and config.rm.enabled and (folder := Run(config.out).stage("rm")).finished:
        return Pretrained(str(folder.model)) if folder.model.exists() else None
    return None


def load_scorer(source: Pretrained, config: Config) -> Scorer:
    from autorule.reward.model import RewardModel
    from autorule.reward.served import ServedRewardModel

    if config.reward_model.url:
        return ServedRewardModel(source, config.reward_model)
    return RewardModel(source, config.reward_model, config.hardware())


def open_reward_model(config: Config) -> tuple[Scorer | None, Calibration | None]:
    if not (source := reward_model_source(config)):
        return None, None
    model = load_scorer(source, config)
    if config.out and (run := Run(config.out)).stage("rm").finished:
        measured = run.stage("rm").record()["models"].get("reward_model")
        if not config.reward_model.model or measured == source.identity:
            return model, Calibration.load(run.calibration)
    splits = load_splits(config.data, config.seed) if config.data.source else None
    return model, Calibration.fit(model, splits, config.reward.include_thinking)


def reward_model_settings(config: Config) -> dict[str, Any]:
    """All that can change its scores, besides its identity."""
    named = config.reward_model
    thinking = {"include_thinking": True} if config.reward.include_thinking else {}
    return {"max_tokens": named.max_tokens, **named.outcome_settings(), **thinking}


def reward_recipe(config: Config) -> Recipe:
    """All that decides a response's reward. Loads no weights."""
    rules = named_rules(config)
    settings: dict[str, Any] = {"reward": config.reward.changed()}
    models = {}
    if rules.needs_judge:
        settings["judge"], models["judge"] = judge_settings(config), judge_identity(config)
    if source := reward_model_source(config):
        settings["reward_model"] = reward_model_settings(config)
        models["reward_model"] = source.identity
    return Recipe(settings, {"rules": rules.hash}, models, config.seed)


def warn_if_fitted_elsewhere(rules: RuleSet, config: Config) -> None:
    fitted = rules.selection
    if not (fitted and fitted.judge and rules.needs_judge):
        return
    fix = "Its thresholds and weights may not suit; run `autorule select` on its parent again."
    if (judge := judge_identity(config)) != fitted.judge:
        warn(f"{config.rules} was fitted with the judge {fitted.judge}, not {judge}. {fix}")
    elif digest(judge_settings(config)) != fitted.judge_settings:
        warn(f"{config.rules} was fitted with other judge settings or prompts. {fix}")
