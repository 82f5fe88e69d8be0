"""What each command runs: which stages, on which rules, into which directory."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from autorule.core.config import Config
from autorule.core.errors import UsageError
from autorule.core.logs import say
from autorule.core.run import STAGES, Run
from autorule.data import Splits, dataset_name, load_splits
from autorule.data.inspection import Power
from autorule.extraction import Extraction
from autorule.extraction.candidates import Step
from autorule.judge import judge_identity
from autorule.llm import Endpoint
from autorule.pipeline.runner import Runner, Stage
from autorule.pipeline.settings import check_split
from autorule.rules import ruleset

TRAINING_STAGES = ("sft", "rm", "grpo")
_JUDGED_STAGES = ("select", "audit", "grpo", "eval")


def run_all(config: Config, after: Callable[[str, Run], None], accept_changes: bool) -> Run:
    """Every stage. `after` is told as each one ends, so that results can be shown at once."""
    run = Run(str(config.out))
    if config.intro and not run.stage("eval").finished:
        say(config.intro.strip() + "\n")
    names = [name for name in STAGES if _is_wanted(name, config)]
    rule_file = (
        run.extracted_rules if config.rules is None else _checked(ruleset.find(config.rules))
    )
    _run_stages(names, config.with_values({"rules": rule_file}), accept_changes, after)
    return run


def extract(config: Config) -> tuple[Path, Power]:
    """The rule file is in the run or, with no `out`, the next version under `./rules`."""
    splits = _load_data(config)
    power = _announce_power(splits, config)
    run = _run_one(
        "extract", splits, config, config.out, partial(_build, "extract", config, splits)
    )
    return run.extracted_rules if config.out else _published(run.extracted_rules), power


def audit(config: Config, out: str | None) -> Run:
    return _run_alone("audit", config, out)


def select(config: Config, out: str | None) -> tuple[Run, Path]:
    """Also returns the child rule file, placed as `extract` places its own."""
    run = _run_alone("select", config, out)
    return run, run.selected_rules if out else _published(run.selected_rules)


def evaluate(config: Config, out: str | None) -> Run:
    from autorule.evaluation.stage import Evaluation

    out = out or (None if config.eval.policies else config.out)  # A run's own policies stay in it.
    asks_own = config.data.source and not config.eval.source
    splits = load_splits(config.data, config.seed, for_training=False) if asks_own else None
    return _run_one("eval", splits, config, out, lambda run: Evaluation(config, run))


def train(
    config: Config, stage: str | None, stop_after: str | None = None, accept_changes: bool = False
) -> Path:
    """One training stage, or all that the config enables. Returns the last one's result."""
    names, config = _training_job(config, stage, stop_after)
    run = Run(str(config.out))
    if not names:
        return run.path
    _run_stages(names, config, accept_changes)
    last = run.stage(names[-1])
    return last.model if last.model.exists() else last.path


def plan_training(config: Config, stage: str | None, processes: int) -> dict[str, dict[str, int]]:
    """What `train` would check and do on that many processes. Loads no weights, writes nothing."""
    from autorule.training import Grpo, RewardModelling, Sft

    names, config = _training_job(config, stage, None)
    splits, run = _load_data(config), Run(str(config.out))
    check_split(run, splits, config)
    kinds: dict[str, Any] = {"sft": Sft, "rm": RewardModelling, "grpo": Grpo}
    stages = {name: kinds[name](config, splits, run, processes) for name in names}
    return {name: each.plan() for name, each in stages.items()}


def plan_extraction(config: Config) -> list[Step]:
    splits = _load_data(config)
    _announce_power(splits, config)
    return Extraction(config, splits, Run(config.out or ".").stage("extract").path).plan()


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
        config = config.with_values({"rules": _checked(_training_rules(config))})
        say(f"Rules: {config.rules}")
    return names, config


def _is_wanted(name: str, config: Config) -> bool:
    if name == "select" and config.rules and ruleset.RuleSet.load(config.rules).selection:
        return False
    optional = {
        "extract": config.rules is None,
        "sft": config.sft.enabled,
        "rm": config.rm.enabled or config.reward_model.model is not None,
        "select": config.select.enabled,
        "audit": config.audit.enabled,
    }
    return optional.get(name, True)


def _training_rules(config: Config) -> Path:
    if config.rules:
        return ruleset.find(config.rules)
    source = config.data.source or "SOURCE"
    folder = ruleset.LOCAL_RULES / dataset_name(source)
    if found := ruleset.latest(folder):
        return found
    raise UsageError(
        f"There are no rules under ./{folder}. "
        f"Run `autorule extract --dataset {source}` first, or pass --rules."
    )


def _checked(rule_file: Path) -> Path:
    ruleset.RuleSet.load(rule_file)
    return rule_file


def _published(rule_file: Path) -> Path:
    return ruleset.publish(ruleset.RuleSet.load(rule_file))


def _load_data(config: Config) -> Splits:
    splits = load_splits(config.data, config.seed)
    say(str(splits))
    return splits


def _announce_power(splits: Splits, config: Config) -> Power:
    power = Power.of(splits, config.select)
    if splits.has_pairs:
        say(str(power))
    return power


def _build(name: str, config: Config, splits: Splits, run: Run) -> Stage:
    """Imports wait until here: they take seconds, which a stage on an endpoint should not pay."""
    if name == "extract":
        return Extraction(config, splits, run.stage(name).path)
    if name == "eval":
        from autorule.evaluation.stage import Evaluation

        return Evaluation(config, run)
    table: dict[str, Callable[[Config, Splits, Run], Stage]]
    if name in ("select", "audit"):
        from autorule.audit import Audit, Selection
        from autorule.pipeline.refinement import RefinedSelection

        table = {"select": RefinedSelection if config.select.refine else Selection, "audit": Audit}
    else:
        from autorule.training import Grpo, RewardModelling, Sft

        table = {"sft": Sft, "rm": RewardModelling, "grpo": Grpo}
    return table[name](config, splits, run)


def _run_alone(name: str, config: Config, out: str | None) -> Run:
    splits = _load_data(config)
    return _run_one(name, splits, config, out, partial(_build, name, config, splits))


def _run_one(
    name: str, splits: Splits | None, config: Config, out: str | None, build: Callable[[Run], Stage]
) -> Run:
    subject = dataset_name(str(config.data.source) if splits else config.eval.source or "prompts")
    # Named for the recipe, so that the same command continues and another starts anew.
    run = Run(out or f"runs/{name}-{subject}-{build(Run('.')).recipe().hash[:8]}")
    Runner(run, splits).execute({name: (build(run), config)})
    return run


def _run_stages(
    names: Sequence[str],
    config: Config,
    accept_changes: bool,
    after: Callable[[str, Run], None] = lambda name, run: None,
) -> None:
    # Everything that can be checked is checked first, not hours in.
    splits, run = _load_data(config), Run(str(config.out))
    if "select" in names and not run.stage("select").finished:
        _announce_power(splits, config)
    if any(name in _JUDGED_STAGES and not run.stage(name).finished for name in names):
        _require_judge(config)
    stages = {}
    for name in names:
        stages[name] = _build(name, config, splits, run), config
        if name == "select":
            config = config.with_values({"rules": run.selected_rules})
    Runner(run, splits, after, accept_changes).execute(stages)


def _require_judge(config: Config) -> None:
    if config.judge.url:
        _ = Endpoint(config.judge, "judge").card
    elif config.judge.model:
        judge_identity(config)
