"""The functions that run stages, and so work in a run directory."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autorule.api import arguments
from autorule.api.arguments import ConfigFile, Overrides, Pairs, Rows, Rules, capped, in_memory
from autorule.audit import revisions
from autorule.audit.stage import AuditResult
from autorule.core import hardware, migrations
from autorule.core.config import Config
from autorule.core.errors import UsageError
from autorule.core.files import read_json, read_jsonl
from autorule.core.hardware import Launcher
from autorule.core.logs import is_main_process, logger
from autorule.core.run import Run
from autorule.core.tables import Row, Tabular
from autorule.data import Splits
from autorule.evaluation import winrate
from autorule.evaluation.results import EvalResult
from autorule.llm import dry_run
from autorule.pipeline import jobs
from autorule.pipeline.stages import TRAINING
from autorule.report import write_page
from autorule.reward import reward_model_source
from autorule.reward.probe import ProbeResult
from autorule.rules import RuleSet, named_rules, ruleset

if TYPE_CHECKING:
    from autorule.audit.explanation import Explanation
    from autorule.pipeline.preflight import TrainingPlan

Folder = str | Path | None


@dataclass(frozen=True)
class TrainResult(Tabular):
    """Its table is GRPO's log, with a row for each step."""

    run: Path
    model: Path  # The last stage's.

    def records(self) -> list[Row]:
        log = Run(self.run).stage("grpo").metrics_log
        return list(read_jsonl(log)) if log.exists() else []


def explain_pairs(
    pairs: Pairs = None, *, teacher: str | None = None, teacher_url: str | None = None,
    judge: str | None = None, judge_url: str | None = None, reward_model: str | None = None,
    rules: Rules | None = None, keep: Rules | None = None,
    config: ConfigFile = None, overrides: Overrides = None, out: Folder = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> "Explanation":  # fmt: skip
    """Find, select and audit the rules that explain the labels, and write the report.

    `rules` join the candidates, and those in `keep` are pinned.
    """
    from autorule.pipeline import explaining

    settings = explaining.with_defaults(arguments.settings(
        config, overrides, pairs, stage="select", out=out, reward_model=reward_model,
        teacher=teacher, teacher_url=teacher_url, judge=judge, judge_url=judge_url,
    ))  # fmt: skip
    folder = Path(settings.out or "runs")
    settings = _with_rule_files(settings, {"rules": rules, "select.keep": keep}, folder)
    with capped(max_calls, max_cost):
        found = explaining.run(settings, in_memory(pairs))
    write_page([Run(found.run)])
    return found


def extract_rules(
    pairs: Pairs = None, *, teacher: str | None = None, teacher_url: str | None = None,
    config: ConfigFile = None, overrides: Overrides = None, out: Folder = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> RuleSet:  # fmt: skip
    """Have a teacher study the training split, and write the rules that explain its labels."""
    named = {"teacher": teacher, "teacher_url": teacher_url}
    with (
        capped(max_calls, max_cost),
        _done("extract", {}, pairs, config, overrides, out, named) as run,
    ):
        return RuleSet.load(run.extracted_rules)


def select_rules(
    rules: Rules | None = None, pairs: Pairs = None, *, keep: Rules | None = None,
    judge: str | None = None, judge_url: str | None = None, reward_model: str | None = None,
    config: ConfigFile = None, overrides: Overrides = None, out: Folder = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> RuleSet:  # fmt: skip
    """Keep the rules that predict the labels of the select split, with fitted thresholds.

    Those in `keep` join them, pinned.
    """
    named = {"judge": judge, "judge_url": judge_url, "reward_model": reward_model}
    given = {"rules": rules, "select.keep": keep}
    with (
        capped(max_calls, max_cost),
        _done("select", given, pairs, config, overrides, out, named) as run,
    ):
        return RuleSet.load(run.selected_rules)


def audit_rules(
    rules: Rules | None = None, pairs: Pairs = None, *,
    judge: str | None = None, judge_url: str | None = None, reward_model: str | None = None,
    config: ConfigFile = None, overrides: Overrides = None, out: Folder = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> AuditResult:  # fmt: skip
    """Measure rules on held-out pairs, and try the tricks that a policy would find."""
    named = {"judge": judge, "judge_url": judge_url, "reward_model": reward_model}
    given = {"rules": rules}
    with (
        capped(max_calls, max_cost),
        _done("audit", given, pairs, config, overrides, out, named) as run,
    ):
        metrics = read_json(run.stage("audit").metrics)
        return AuditResult.model_validate(migrations.audit_metrics(metrics))


def probe_reward(
    rules: Rules | None = None, pairs: Pairs = None, *, policy: str | None = None,
    judge: str | None = None, judge_url: str | None = None, reward_model: str | None = None,
    config: ConfigFile = None, overrides: Overrides = None, out: Folder = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> ProbeResult:  # fmt: skip
    """Search for bad replies that the whole reward prefers to the chosen ones."""
    from autorule.pipeline import probing

    settings = arguments.settings(
        config,
        overrides,
        pairs,
        out=out,
        judge=judge,
        judge_url=judge_url,
        reward_model=reward_model,
    )
    splits = arguments.all_splits(pairs, settings)
    has_more = bool(splits.checklist_inputs or reward_model_source(settings))
    rule_set = arguments.rule_set(rules, settings, has_more)
    run = Run(settings.out or f"runs/probe-{splits.name}-{rule_set.hash[:8]}")
    with capped(max_calls, max_cost):
        return probing.run(settings, rule_set, splits, policy, run)


def compare_audits(run: str | Path, against: Folder = None) -> revisions.Comparison | None:
    """A run's audit beside another run's, or else beside its own last one. None if it has none."""
    own, kept = revisions.find_audit(Path(run)), revisions.earlier_audits(Run(run))
    earlier = revisions.find_audit(Path(against)) if against else None
    if kept and (not earlier or earlier.samefile(own)):
        earlier = kept[-1]
    return revisions.compare(earlier, own) if earlier else None


def train_policy(
    rules: Rules | None = None, pairs: Pairs = None, *, policy: str | None = None,
    judge: str | None = None, judge_url: str | None = None, reward_model: str | None = None,
    stage: str | None = None, stop_after: str | None = None, accept_changes: bool = False,
    config: ConfigFile = None, overrides: Overrides = None, out: Folder = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> TrainResult:  # fmt: skip
    """SFT, a reward model, then GRPO. A new run takes `grpo.yaml`, unless a config is named."""
    if dry_run.current():
        raise UsageError("For a dry run of training, call plan_training.")
    hardware.keep_to_one_gpu()
    settings = arguments.settings(
        config, overrides, pairs, default="grpo.yaml", out=out,
        policy=policy, judge=judge, judge_url=judge_url, reward_model=reward_model,
    )  # fmt: skip
    run, names = Run(str(settings.out)), [*map(_training_stage, (stage, stop_after))]
    settings = _with_rule_files(settings, {"rules": rules}, run.path)
    with capped(max_calls, max_cost):
        model = jobs.train(settings, in_memory(pairs), names[0], names[1], accept_changes)
    return TrainResult(run.path, model)


def plan_training(
    rules: Rules | None = None, pairs: Pairs = None, *, stage: str | None = None,
    launcher: str | None = None, processes: int | None = None, port: int | None = None,
    gpu_memory: float | None = None, accept_changes: bool = False,
    config: ConfigFile = None, overrides: Overrides = None, out: Folder = None,
) -> "TrainingPlan":  # fmt: skip
    """What `train_policy` would do and need, and its `problems`. Loads no weights."""
    from autorule.pipeline import preflight

    settings = arguments.settings(
        config, overrides, pairs, default="grpo.yaml", for_gpu=bool(gpu_memory), out=out
    )
    read = Launcher.read(launcher) if launcher else Launcher.current()
    planned = replace(read, processes=processes or read.processes, port=port or read.port)
    with tempfile.TemporaryDirectory(prefix="autorule-") as scratch:
        settings = _with_rule_files(settings, {"rules": rules}, Path(scratch))
        return preflight.check(
            settings, in_memory(pairs), _training_stage(stage), planned, gpu_memory, accept_changes
        )


def evaluate_policy(
    policies: str | Path | Sequence[str | Path] = (), pairs: Pairs = None, *,
    baseline: str | None = None, prompts: str | None = None, rules: Rules | None = None,
    evaluator: str | None = None, evaluator_url: str | None = None,
    judge: str | None = None, judge_url: str | None = None,
    config: ConfigFile = None, overrides: Overrides = None, out: Folder = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> EvalResult:  # fmt: skip
    """Compare policies with a baseline. With none named, a run's own: after against before."""
    listed = [policies] if isinstance(policies, str | Path) else policies
    named = {
        "policies": [*map(str, listed)], "baseline": baseline, "prompts": prompts, "judge": judge,
        "judge_url": judge_url, "evaluator": evaluator, "evaluator_url": evaluator_url,
    }  # fmt: skip
    given = {"rules": rules}
    with (
        capped(max_calls, max_cost),
        _done("eval", given, pairs, config, overrides, out, named) as run,
    ):
        return EvalResult.read(run)


def run_pipeline(
    pairs: Pairs = None, *, accept_changes: bool = False,
    after_stage: Callable[[str, Path], None] = lambda name, run: None,
    config: ConfigFile = None, overrides: Overrides = None, out: Folder = None,
    max_calls: int | None = None, max_cost: float | None = None,
) -> TrainResult:  # fmt: skip
    """Every stage, then the report. A new run takes `quickstart.yaml`, unless a config is named."""
    hardware.keep_to_one_gpu()
    settings = arguments.settings(
        config, overrides, pairs, stage="extract", default="quickstart.yaml", out=out
    )
    with capped(max_calls, max_cost):
        run = jobs.run_all(
            settings,
            in_memory(pairs),
            lambda name, run: after_stage(name, run.path),
            accept_changes,
        )
    if is_main_process():
        write_page([run])
    return TrainResult(run.path, run.stage("grpo").model)


def pack_reward(run: str | Path, out: str | Path) -> Path:
    """A run's reward as one folder, which works anywhere and holds no pair."""
    from autorule.pipeline import packing

    if not (source := Run(run)).exists:
        raise UsageError(f"{run} holds no run. Give the directory that --out named.")
    return packing.pack(arguments.settings(source.config, None), Path(out).expanduser().absolute())


def write_report(*runs: str | Path, output: Folder = None, with_text: bool = True) -> Path:
    """One self-contained HTML page, by default in the first run."""
    return write_page([*map(Run, runs)], Path(output) if output else None, with_text=with_text)


def win_rate(annotations: Rows, *, policy: str | None = None, difficulty: Folder = None) -> Row:
    """Plain and length-controlled, from annotations in AlpacaEval's shape."""
    groups = winrate.read_annotations(arguments.source_of(annotations))
    name = policy or next(iter(groups))
    if name not in groups or (policy is None and len(groups) > 1):
        raise UsageError(f"The annotations hold {', '.join(groups)}. Choose one with --policy.")
    difficulties = winrate.read_difficulties(Path(difficulty)) if difficulty else None
    return {"policy": name, **winrate.summarise(groups[name], difficulties)}


def _training_stage(name: str | None) -> str | None:
    if name not in (None, *TRAINING):
        raise UsageError(f"There is no training stage {name!r}. Choose from {', '.join(TRAINING)}.")
    return name


def _with_rule_files(config: Config, given: Mapping[str, Rules | None], folder: Path) -> Config:
    """Stages read rules from the files that settings name, so those in memory are saved."""
    loaded = {key: arguments.rule_set(v, config) for key, v in given.items() if v is not None}
    for key, rule_set in loaded.items():
        if path := arguments.path_of(given[key]):
            file = ruleset.find(path)
        else:
            rule_set.save(file := folder / f"rules-{rule_set.hash}.yaml")
        config = config.with_values({key: file})
    return config


def splits_for(stage: str, config: Config, pairs: Pairs = None) -> Splits | None:
    if isinstance(pairs, Splits):
        return pairs
    if stage != "eval":
        return jobs.load_data(config, in_memory(pairs), for_training=stage != "audit")
    asks_own = (config.data.source or pairs is not None) and not config.eval.source
    return arguments.all_splits(pairs, config) if asks_own else None


@contextmanager
def _done(
    stage: str, rules: Mapping[str, Rules | None], pairs: Pairs,
    config: ConfigFile, overrides: Overrides, out: Folder, named: dict[str, Any],
) -> Iterator[Run]:  # fmt: skip
    """With no `out`, a temporary run stands in. It outlives only a failure, to save paid calls."""
    kept: dict[str, Any] = {} if isinstance(config, Config) else {"out": out}
    settings = arguments.settings(config, overrides, pairs, stage=stage, **named, **kept)
    splits = splits_for(stage, settings, pairs)
    if stage == "eval" and not settings.eval.policies:  # A run's own policies stay in it.
        out = out or settings.out
    scratch, is_worth_keeping = Path(tempfile.mkdtemp(prefix="autorule-")), False
    run = Run(out or scratch)
    try:
        settings = _with_rule_files(settings, rules, scratch if dry_run.current() else run.path)
        is_discovery = stage == "select" and settings.select.discover and not settings.rules
        if "rules" in rules and stage != "eval" and not is_discovery:
            named_rules(settings)
            settings = settings.with_values({"rules": ruleset.find(str(settings.rules))})
        is_worth_keeping = not (out or dry_run.current())
        jobs.run_one(stage, settings, splits, run)
        is_worth_keeping &= bool(run.stage(stage).unanswered)
        if is_worth_keeping:
            logger.warning(f"to ask only for what is missing, pass out={str(run.path)!r}.")
        yield run
    except BaseException as error:
        if is_worth_keeping:
            error.add_note(f"To continue from the work so far, pass out={str(run.path)!r}.")
        raise
    finally:
        if not is_worth_keeping:
            shutil.rmtree(scratch)
