"""Run stages in order, skipping those that are already finished."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from autorule import rules
from autorule.config import Config
from autorule.console import is_main_process, say
from autorule.data import Splits, dataset_name, load_splits
from autorule.errors import UsageError
from autorule.extraction import Extraction
from autorule.llm import Endpoint
from autorule.models import hide_brief_progress_bars, release_memory
from autorule.run import Recipe, Run

TRAINING_STAGES = ("sft", "rm", "grpo")
ALL_STAGES = ("extract", *TRAINING_STAGES, "eval")


class Stage(Protocol):
    """Building one checks its settings and loads no weights."""

    def recipe(self) -> Recipe:
        """Called once the stages before it have finished."""
        ...

    def execute(self) -> dict[str, int]:
        """Do the work; return counts of rows, drops and failures."""
        ...


def run_all(config: Config, on_rules: Callable[[Path], None]) -> Run:
    """Every stage. `on_rules` is told where the rules are as soon as they exist."""
    run = Run(str(config.out))
    if config.intro and not run.stage("eval").finished:
        say(config.intro.strip() + "\n")
    names = [name for name in ALL_STAGES if _is_wanted(name, config)]
    rule_file = run.extracted_rules if config.rules is None else _checked(rules.find(config.rules))

    def after(name: str) -> None:
        if name == "extract" and is_main_process():
            on_rules(rule_file)

    _run_stages(names, config.with_values({"rules": rule_file}), run, after)
    return run


def extract(config: Config) -> Path:
    """Returns the rule file: in the run, or with no `out`, the next version under `./rules`."""
    splits = _load_data(config)
    if config.out:
        run = Run(config.out)
    else:
        # Named for the recipe, so that the same command continues and another starts afresh.
        recipe = Extraction(config, splits, Run(".")).recipe()
        run = Run(Path("runs") / f"extract-{splits.name}-{recipe.hash[:8]}")
    _run_stages(["extract"], config, run, splits=splits)
    if config.out:
        return run.extracted_rules
    return rules.publish(rules.RuleSet.load(run.extracted_rules))


def train(config: Config, stage: str | None) -> Path:
    """One training stage, or all that the config enables. Returns the last one's result."""
    run = Run(str(config.out))
    names = [stage] if stage else [name for name in TRAINING_STAGES if _is_wanted(name, config)]
    if stage == "grpo" and _is_wanted("rm", config):
        if not (config.reward_model.model or run.stage("rm").finished):
            raise UsageError(
                f"{run.path} has no reward model yet. Run --stage rm first, name a ready one with "
                "--reward-model, or use --set rm.enabled=false to train on the rules alone."
            )
        if config.reward_model.model:
            names.insert(0, "rm")  # A ready model still has to be standardised.
    if "grpo" in names:
        config = config.with_values({"rules": _checked(_training_rules(config, run))})
        say(f"Rules: {config.rules}")
    _run_stages(names, config, run)
    last = run.stage(names[-1])
    return last.model if last.model.exists() else last.path


def _is_wanted(name: str, config: Config) -> bool:
    optional = {
        "extract": config.rules is None,
        "sft": config.sft.enabled,
        "rm": config.rm.enabled or config.reward_model.model is not None,
    }
    return optional.get(name, True)


def _training_rules(config: Config, run: Run) -> Path:
    grpo = run.stage("grpo")
    if config.rules:
        return rules.find(config.rules)
    if grpo.last_checkpoint and not grpo.finished:
        return run.pinned_rules  # A newer version must not change a run that is under way.
    if run.stage("extract").finished:
        return run.extracted_rules
    source = config.data.source or "SOURCE"
    folder = rules.LOCAL_RULES / dataset_name(source)
    if found := rules.latest(folder):
        return found
    raise UsageError(
        f"There are no rules under ./{folder}. "
        f"Run `autorule extract --dataset {source}` first, or pass --rules."
    )


def _checked(rule_file: Path) -> Path:
    rules.RuleSet.load(rule_file)
    return rule_file


def _load_data(config: Config) -> Splits:
    splits = load_splits(config.data, config.seed)
    say(str(splits))
    return splits


def _build(name: str, config: Config, splits: Splits, run: Run) -> Stage:
    if name == "extract":
        return Extraction(config, splits, run)

    # Importing these takes seconds, which extraction through an endpoint should not pay.
    from autorule.evaluation import BeforeAndAfter
    from autorule.training import Grpo, RewardModelling, Sft

    table: dict[str, Callable[[Config, Splits, Run], Stage]]
    table = {"sft": Sft, "rm": RewardModelling, "grpo": Grpo, "eval": BeforeAndAfter}
    return table[name](config, splits, run)


def _run_stages(
    names: Sequence[str],
    config: Config,
    run: Run,
    after: Callable[[str], None] = lambda name: None,
    splits: Splits | None = None,
) -> None:
    # Everything that can be checked is checked first, not hours in.
    splits = splits or _load_data(config)
    if config.judge.url and "grpo" in names and not run.stage(names[-1]).finished:
        _ = Endpoint(config.judge, "judge").card
    stages = {name: _build(name, config, splits, run) for name in names}
    hide_brief_progress_bars()
    with run.locked():
        for number, name in enumerate(names, 1):
            _run_stage(stages.pop(name), name, f"[{number}/{len(names)}] {name}", config, run)
            after(name)
            release_memory()


def _run_stage(stage: Stage, name: str, title: str, config: Config, run: Run) -> None:
    folder, recipe = run.stage(name), stage.recipe()
    if not folder.needs_running(recipe):
        say(f"{title}: already finished.")
        return
    say(f"\n{title}")
    _wait_for_all_ranks()
    run.save_config(config)
    folder.start(recipe)
    folder.finish(recipe, stage.execute())
    _wait_for_all_ranks()


def _wait_for_all_ranks() -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.barrier()
