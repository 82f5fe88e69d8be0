"""What each command runs: which stages, on which rules, into which directory."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from autorule.core.config import Config
from autorule.core.errors import UsageError
from autorule.core.launcher import Launcher
from autorule.core.logs import logger
from autorule.core.run import Run
from autorule.data import Splits, dataset_name, load_splits
from autorule.data.inspection import Power
from autorule.judge import judge_identity
from autorule.llm import Endpoint
from autorule.llm.forecast import Forecast
from autorule.pipeline.runner import Runner
from autorule.pipeline.settings import check_split
from autorule.pipeline.stages import TABLE, TRAINING
from autorule.rules import RuleSet, ruleset


def load_data(config: Config, rows: Any = None) -> Splits:
    splits = load_splits(config.data, config.seed, rows=rows)
    logger.info(str(splits))
    return splits


def announce_power(splits: Splits, config: Config) -> Power:
    power = Power.of(splits, config.select)
    if splits.has_pairs:
        logger.info(str(power))
    return power


def run_for(name: str, config: Config, splits: Splits | None, out: str | None) -> Run:
    """With no `out` it is named for the recipe: the same command continues, another starts anew."""
    if out:
        return Run(out)
    subject = splits.name if splits else dataset_name(config.eval.source or "prompts")
    recipe = TABLE[name].build(config, splits, Run(".")).recipe()
    return Run(f"runs/{name}-{subject}-{recipe.hash[:8]}")


def run_one(name: str, config: Config, splits: Splits | None, run: Run) -> None:
    Runner(run, splits).execute({name: (TABLE[name].build(config, splits, run), config)})


def foresee(
    name: str, config: Config, splits: Splits | None, run: Run, forecast: Forecast | None = None
) -> Forecast:
    """The calls that a stage has yet to make."""
    forecast, stage = forecast or Forecast(), TABLE[name].build(config, splits, run)
    if splits:
        check_split(run, splits, config)
    if Runner(run, splits).is_needed(name, run.stage(name), stage.recipe(), config):
        stage.foresee(forecast)
    else:
        forecast.note(f"{name} is already finished.")
    return forecast


def foresee_all(config: Config) -> Forecast:
    """Each stage's calls, as far as its rules and replies can be known."""
    splits, run, forecast = load_data(config), Run(str(config.out)), Forecast()
    wanted = [
        name for name in ("extract", "select", "audit", "eval") if TABLE[name].is_wanted(config)
    ]
    for name in wanted:
        if name == "eval" and not run.stage("grpo").finished:
            forecast.note("`autorule train --dry-run` counts GRPO's calls. Evaluation follows it.")
            break
        foresee(name, config, splits, run, forecast)
        if TABLE[name].writes == "rules.yaml":
            if not run.stage(name).finished:
                forecast.note(f"The later stages can be counted once {name} has made the rules.")
                break
            config = config.with_values({"rules": TABLE[name].result(run)})
    return forecast


def run_all(config: Config, after: Callable[[str, Run], None], accept_changes: bool) -> Run:
    """Every stage. `after` is told as each one ends, so that results can be shown at once."""
    run = Run(str(config.out))
    if config.intro and not run.stage("eval").finished:
        logger.info(config.intro.strip() + "\n")
    names = [name for name, entry in TABLE.items() if entry.is_wanted(config)]
    rule_file = run.extracted_rules if config.rules is None else _checked(config.rules)
    _run_stages(names, config.with_values({"rules": rule_file}), accept_changes, after)
    return run


def evaluation(config: Config, out: str | None) -> tuple[Splits | None, Run]:
    out = out or (None if config.eval.policies else config.out)  # A run's own policies stay in it.
    asks_own = config.data.source and not config.eval.source
    splits = load_splits(config.data, config.seed, for_training=False) if asks_own else None
    return splits, run_for("eval", config, splits, out)


def train(config: Config, stage: str | None, stop_after: str | None, accept_changes: bool) -> Path:
    """One training stage, or all that the config enables. Returns the last one's result."""
    names, config = _training_job(config, stage, stop_after)
    run = Run(str(config.out))
    if not names:
        return run.path
    _run_stages(names, config, accept_changes)
    result = TABLE[names[-1]].result(run)
    return result if result.exists() else result.parent


def plan_training(config: Config, stage: str | None, launcher: Launcher) -> dict[str, Any]:
    """What `train` would check and do under that launcher. Loads no weights, writes nothing."""
    names, config = _training_job(config, stage, None)
    splits, run = load_data(config), Run(str(config.out))
    check_split(run, splits, config)
    stages = {name: TABLE[name].build(config, splits, run, launcher) for name in names}
    return {name: each.plan() for name, each in stages.items()}


def _training_job(
    config: Config, stage: str | None, stop_after: str | None
) -> tuple[list[str], Config]:
    run = Run(str(config.out))
    names = [stage] if stage else [name for name in TRAINING if TABLE[name].is_wanted(config)]
    if stage == "grpo" and config.distill.enabled:
        names.insert(0, "distill")
    if stage == "grpo" and TABLE["rm"].is_wanted(config):
        if not (config.reward_model.model or run.stage("rm").finished):
            raise UsageError(
                f"{run.path} has no reward model yet. Run --stage rm first, name a ready one with "
                "--reward-model, or use --set rm.enabled=false to train on the rules alone."
            )
        if config.reward_model.model:
            names.insert(0, "rm")  # A ready model still has to be standardised.
    names = [name for name in names if TRAINING.index(name) <= TRAINING.index(stop_after or "grpo")]
    if any("rules" in TABLE[name].reads for name in names):
        config = config.with_values({"rules": _checked(config.rules or _latest_rules(config))})
        logger.info(f"Rules: {config.rules}")
    return names, config


def _latest_rules(config: Config) -> Path:
    source = config.data.source or "SOURCE"
    folder = ruleset.LOCAL_RULES / dataset_name(source)
    if found := ruleset.latest(folder):
        return found
    raise UsageError(
        f"There are no rules under ./{folder}. "
        f"Run `autorule extract --dataset {source}` first, or pass --rules."
    )


def _checked(rules: str | Path) -> Path:
    RuleSet.load(rules)
    return ruleset.find(rules)


def _run_stages(
    names: Sequence[str],
    config: Config,
    accept_changes: bool,
    after: Callable[[str, Run], None] = lambda name, run: None,
) -> None:
    # Everything that can be checked is checked first, not hours in.
    splits, run = load_data(config), Run(str(config.out))
    waiting = [TABLE[name] for name in names if not run.stage(name).finished]
    if TABLE["select"] in waiting:
        announce_power(splits, config)
    if any("judge" in entry.settings for entry in waiting):
        if config.judge.url:
            _ = Endpoint(config.judge, "judge").card
        elif config.judge.model:
            judge_identity(config.judge, config.hardware)
    stages = {}
    for name in names:
        stages[name] = TABLE[name].build(config, splits, run), config
        if TABLE[name].writes == "rules.yaml":
            config = config.with_values({"rules": TABLE[name].result(run)})
    Runner(run, splits, after, accept_changes).execute(stages)
