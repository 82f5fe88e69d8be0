"""Run stages in order, skipping those that are already finished."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from autorule import rules
from autorule.config import Config
from autorule.console import is_main_process, say
from autorule.data import Splits, dataset_name, load_splits
from autorule.errors import UsageError
from autorule.extraction import Extraction
from autorule.extraction.planning import Step
from autorule.judge import judge_identity
from autorule.llm import Endpoint
from autorule.models import hide_brief_progress_bars, release_memory
from autorule.run import Recipe, Run, StageFolder

TRAINING_STAGES = ("sft", "rm", "grpo")
ALL_STAGES = ("extract", "sft", "rm", "select", "audit", "grpo", "eval")
_JUDGED_STAGES = ("select", "audit", "grpo", "eval")


class Stage(Protocol):
    """Building one checks its settings and loads no weights."""

    def recipe(self) -> Recipe:
        """Called once the stages before it have finished."""
        ...

    def execute(self) -> dict[str, int]:
        """Do the work; return counts of rows, drops and failures."""
        ...


def run_all(config: Config, after: Callable[[str, Run], None], accept_changes: bool) -> Run:
    """Every stage. `after` is told as each one ends, so that results can be shown at once."""
    run = Run(str(config.out))
    if config.intro and not run.stage("eval").finished:
        say(config.intro.strip() + "\n")
    names = [name for name in ALL_STAGES if _is_wanted(name, config)]
    rule_file = run.extracted_rules if config.rules is None else _checked(rules.find(config.rules))
    _run_stages(
        names,
        config.with_values({"rules": rule_file}),
        run,
        after=after,
        accept_changes=accept_changes,
    )
    return run


def extract(config: Config) -> Path:
    """Returns the rule file: in the run, or with no `out`, the next version under `./rules`."""
    run = _run_alone("extract", config, config.out)
    return run.extracted_rules if config.out else _published(run.extracted_rules)


def audit(config: Config, out: str | None) -> Run:
    return _run_alone("audit", config, out)


def select(config: Config, out: str | None) -> tuple[Run, Path]:
    """Also returns the child rule file, placed as `extract` places its own."""
    run = _run_alone("select", config, out)
    return run, run.selected_rules if out else _published(run.selected_rules)


def train(
    config: Config, stage: str | None, stop_after: str | None = None, accept_changes: bool = False
) -> Path:
    """One training stage, or all that the config enables. Returns the last one's result."""
    names, config = _training_job(config, stage, stop_after)
    run = Run(str(config.out))
    if not names:
        return run.path
    _run_stages(names, config, run, accept_changes=accept_changes)
    last = run.stage(names[-1])
    return last.model if last.model.exists() else last.path


def plan_training(config: Config, stage: str | None, processes: int) -> dict[str, dict[str, int]]:
    """What `train` would check and do on that many processes. Loads no weights, writes nothing."""
    from autorule.training import Grpo, RewardModelling, Sft

    names, config = _training_job(config, stage, None)
    splits, run = _load_data(config), Run(str(config.out))
    kinds: dict[str, Any] = {"sft": Sft, "rm": RewardModelling, "grpo": Grpo}
    stages = {name: kinds[name](config, splits, run, processes) for name in names}
    return {name: each.plan() for name, each in stages.items()}


def plan_extraction(config: Config) -> list[Step]:
    return Extraction(config, _load_data(config), Path()).plan()


def _training_job(
    config: Config, stage: str | None, stop_after: str | None
) -> tuple[list[str], Config]:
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
    allowed = TRAINING_STAGES[: TRAINING_STAGES.index(stop_after or "grpo") + 1]
    names = [name for name in names if name in allowed]
    if "grpo" in names:
        config = config.with_values({"rules": _checked(_training_rules(config, run))})
        say(f"Rules: {config.rules}")
    return names, config


def _is_wanted(name: str, config: Config) -> bool:
    if name == "select" and config.rules and rules.RuleSet.load(config.rules).selection:
        return False
    optional = {
        "extract": config.rules is None,
        "sft": config.sft.enabled,
        "rm": config.rm.enabled or config.reward_model.model is not None,
        "select": config.select.enabled,
        "audit": config.audit.enabled,
    }
    return optional.get(name, True)


def _training_rules(config: Config, run: Run) -> Path:
    grpo = run.stage("grpo")
    if config.rules:
        return rules.find(config.rules)
    if grpo.last_checkpoint and not grpo.finished:
        return run.pinned_rules  # A newer version must not change a run that is under way.
    source = config.data.source or "SOURCE"
    folder = rules.LOCAL_RULES / dataset_name(source)
    if found := run.latest_rules() or rules.latest(folder):
        return found
    raise UsageError(
        f"There are no rules under ./{folder}. "
        f"Run `autorule extract --dataset {source}` first, or pass --rules."
    )


def _checked(rule_file: Path) -> Path:
    rules.RuleSet.load(rule_file)
    return rule_file


def _published(rule_file: Path) -> Path:
    return rules.publish(rules.RuleSet.load(rule_file))


def _load_data(config: Config) -> Splits:
    splits = load_splits(config.data, config.seed)
    say(str(splits))
    return splits


def _build(name: str, config: Config, splits: Splits, run: Run) -> Stage:
    """Imports wait until here: they take seconds, which a stage on an endpoint should not pay."""
    if name == "extract":
        return Extraction(config, splits, run.stage(name).path)
    table: dict[str, Callable[[Config, Splits, Run], Stage]]
    if name in ("select", "audit"):
        from autorule.audit import Audit, Selection
        from autorule.refinement import RefinedSelection

        table = {"select": RefinedSelection if config.select.refine else Selection, "audit": Audit}
    else:
        from autorule.evaluation import BeforeAndAfter
        from autorule.training import Grpo, RewardModelling, Sft

        table = {"sft": Sft, "rm": RewardModelling, "grpo": Grpo, "eval": BeforeAndAfter}
    return table[name](config, splits, run)


def _run_alone(name: str, config: Config, out: str | None) -> Run:
    """Leaves an existing `config.yaml` as it is, since that describes the whole run."""
    splits = _load_data(config)
    if not out:  # Named for the recipe, so that the same command continues and another starts anew.
        recipe = _build(name, config, splits, Run(".")).recipe()
        out = f"runs/{name}-{splits.name}-{recipe.hash[:8]}"
    run = Run(out)
    _run_stages([name], config, run, splits, saves_config=not run.config.exists())
    return run


def _run_stages(
    names: Sequence[str],
    config: Config,
    run: Run,
    splits: Splits | None = None,
    after: Callable[[str, Run], None] = lambda name, run: None,
    saves_config: bool = True,
    accept_changes: bool = False,
) -> None:
    # Everything that can be checked is checked first, not hours in.
    splits = splits or _load_data(config)
    if any(name in _JUDGED_STAGES and not run.stage(name).finished for name in names):
        _require_judge(config)
    configs = {}
    for name in names:
        configs[name] = config
        if name == "select":
            config = config.with_values({"rules": run.selected_rules})
    stages = {name: _build(name, configs[name], splits, run) for name in names}
    hide_brief_progress_bars()
    with run.locked():
        for number, name in enumerate(names, 1):
            stage, folder = stages.pop(name), run.stage(name)
            title, recipe = f"[{number}/{len(names)}] {name}", stage.recipe()
            is_needed = _is_needed(name, recipe, configs[name], run, folder, accept_changes)
            _wait_for_all_ranks()  # Every rank must decide before the first one writes.
            say(f"\n{title}" if is_needed else f"{title}: already finished.")
            if is_needed:
                if saves_config:
                    run.save_config(configs[name])
                folder.start(recipe)
                folder.finish(recipe, stage.execute())
                _wait_for_all_ranks()
            if is_main_process():
                after(name, run)
            del stage
            release_memory()


def _is_needed(
    name: str, recipe: Recipe, config: Config, run: Run, folder: StageFolder, accept_changes: bool
) -> bool:
    grpo = run.stage("grpo")
    is_under_way = grpo.last_checkpoint and not grpo.finished
    if name == "rm" and config.reward_model.model and is_under_way and folder.differs(recipe):
        if accept_changes:  # A ready reward model is only standardised, so no training is lost.
            return True
        raise UsageError(
            f"{grpo.path} has checkpoints made with another reward model, or other data for it, "
            f"than {config.reward_model.model}. To resume with it, pass --accept-changes."
        )
    return folder.needs_running(recipe, accept_changes=accept_changes)


def _require_judge(config: Config) -> None:
    if config.judge.url:
        _ = Endpoint(config.judge, "judge").card
    elif config.judge.model:
        judge_identity(config)


def _wait_for_all_ranks() -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.barrier()
