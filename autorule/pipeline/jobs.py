"""What each command runs: which stages, on which rules, into which directory.

Stages run in order under the run's lock, and those that are already finished are skipped.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autorule.core import migrations
from autorule.core.config import Config
from autorule.core.errors import UsageError, collecting_incomplete
from autorule.core.files import digest
from autorule.core.logs import is_main_process, logger
from autorule.core.models import hide_brief_progress_bars, release_memory
from autorule.core.run import STAGES, Fingerprint, Run, StageFolder
from autorule.curation.inspection import Power
from autorule.data import Splits, dataset_name, load_splits
from autorule.judge import judge_identity
from autorule.llm import Endpoint, dry_run
from autorule.pipeline.readiness import MAKE_THE_REWARD, require_sound_reward
from autorule.pipeline.settings import check_split, save_config, save_split
from autorule.pipeline.stages import TABLE, TRAINING, Stage
from autorule.report import write_model_card
from autorule.reward.reward import Calibration
from autorule.rules import RuleSet, ruleset

if TYPE_CHECKING:
    from autorule.training.memory import Target


def load_data(config: Config, rows: Any = None, *, for_training: bool = True) -> Splits:
    splits = load_splits(config.data, config.seed, rows=rows, for_training=for_training)
    logger.info(str(splits))
    return splits


def announce_power(splits: Splits, config: Config) -> Power:
    power = Power.of(splits, config.select)
    if splits.has_pairs:
        logger.info(str(power))
    return power


def run_for(name: str, config: Config, splits: Splits | None, out: str | None) -> Run:
    """With no `out`, its name has the fingerprint, so that only the same command continues it."""
    if out:
        return Run(out)
    subject = splits.name if splits else dataset_name(config.eval.source or "prompts")
    fingerprint = TABLE[name].build(config, splits, Run(".")).fingerprint()
    run = Run(f"runs/{name}-{subject}-{fingerprint.hash[:8]}")
    # Two servers may list one name for two models.
    if run.stage(name).finished and _servers(Config.load(run.config)) != _servers(config):
        return Run(f"{run.path}-{digest(_servers(config))[:4]}")
    return run


def _servers(config: Config) -> list[str | None]:
    return [config.teacher.url, config.judge.url, config.reward_model.url, config.evaluator.url]


def run_one(name: str, config: Config, splits: Splits | None, run: Run) -> None:
    if dry_run.current():
        count_calls(name, config, splits, run)
        dry_run.end()
    Runner(run, splits).execute({name: (TABLE[name].build(config, splits, run), config)})


def count_calls(name: str, config: Config, splits: Splits | None, run: Run) -> None:
    """Run the stage in a scratch copy of the run, which has the answers that are saved."""
    if splits:
        check_split(run, splits, config)
    fingerprint = TABLE[name].build(config, splits, run).fingerprint()
    if not Runner(run, splits).is_needed(name, run.stage(name), fingerprint, config):
        dry_run.note(f"{name} is already finished.")
        return
    with tempfile.TemporaryDirectory(prefix="autorule-") as scratch:
        for entry in run.path.glob("*"):
            if entry in (run.stage(name).path, run.rule_versions):  # All that a stage writes to.
                shutil.copytree(entry, Path(scratch, entry.name))
            else:
                Path(scratch, entry.name).symlink_to(entry.absolute())
        TABLE[name].build(config, splits, Run(scratch)).execute()


def _count_all_calls(config: Config, splits: Splits, run: Run) -> None:
    """Each stage's, as far as its rules and replies can be known."""
    asking = ("extract", "select", "audit", "eval")
    for name in [name for name in asking if TABLE[name].is_wanted(config)]:
        if name == "eval" and not run.stage("grpo").finished:
            dry_run.note("`autorule train --dry-run` counts GRPO's calls. Evaluation follows it.")
            break
        count_calls(name, config, splits, run)
        if TABLE[name].writes == "rules.yaml":
            if not run.stage(name).finished:
                dry_run.note(f"The later stages can be counted once {name} has made the rules.")
                break
            config = config.with_values({"rules": TABLE[name].result(run)})


def run_all(
    config: Config, rows: Any, after: Callable[[str, Run], None], accept_changes: bool
) -> Run:
    """Every stage. `after` is told as each one ends, so that results can be shown at once."""
    run = Run(str(config.out))
    if dry_run.current():
        _count_all_calls(config, load_data(config, rows), run)
        dry_run.end()
    if config.intro and not run.stage("eval").finished:
        logger.info(config.intro.strip() + "\n")
    names = [name for name, entry in TABLE.items() if entry.is_wanted(config)]
    rule_file = run.extracted_rules if config.rules is None else _checked(config.rules)
    run_stages(
        names,
        config.with_values({"rules": rule_file}),
        load_data(config, rows),
        accept_changes,
        after,
    )
    return run


def train(
    config: Config, rows: Any, stage: str | None, stop_after: str | None, accept_changes: bool
) -> Path:
    """One training stage, or all that the config enables. Returns the last one's result."""
    names, config = _training_job(config, stage, stop_after)
    run = Run(str(config.out))
    if not names:
        return run.path
    run_stages(names, config, load_data(config, rows), accept_changes)
    result = TABLE[names[-1]].result(run)
    return result if result.exists() else result.parent


def plan_training(
    config: Config, rows: Any, stage: str | None, target: "Target", accept_changes: bool
) -> dict[str, Any]:
    """What `train` would check and do there. Loads no weights, writes nothing."""
    names, config = _training_job(config, stage, None)
    _upgrades(names, config, accept_changes)
    splits, run = load_data(config, rows), Run(str(config.out))
    check_split(run, splits, config)
    if "grpo" in names:
        require_sound_reward(config, run, accept_changes, {"distill"} & set(names))
    stages = {name: TABLE[name].build(config, splits, run, target) for name in names}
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


def _upgrades(names: Sequence[str], config: Config, accept_changes: bool) -> list[str]:
    """How GRPO would differ from what an earlier release's settings ask. It must be accepted."""
    run = Run(str(config.out))
    if "grpo" not in names or (folder := run.stage("grpo")).finished:
        return []
    begun = folder.recorded() if folder.has_work else {}
    changes = migrations.grpo_changes(config.retired, begun, run.chosen_length.exists())
    if changes and not accept_changes:
        raise migrations.refusal(changes, "To go on without those keys, pass --accept-changes.")
    return changes


def run_stages(
    names: Sequence[str],
    config: Config,
    splits: Splits,
    accept_changes: bool = False,
    after: Callable[[str, Run], None] = lambda name, run: None,
) -> None:
    # Everything that can be checked is checked first, not hours in.
    run = Run(str(config.out))
    upgrades = _upgrades(names, config, accept_changes)
    config = config.model_copy(update={"retired": {}}) if upgrades else config
    waiting = [TABLE[name] for name in names if not run.stage(name).finished]
    if TABLE["select"] in waiting and not config.select.discover:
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
    Runner(run, splits, after, accept_changes, upgrades).execute(stages)


@dataclass(frozen=True)
class Runner:
    run: Run
    splits: Splits | None  # None where the stage reads no pairs of the run's.
    after: Callable[[str, Run], None] = lambda name, run: None
    accept_changes: bool = False
    upgrades: Sequence[str] = ()  # Accepted, for GRPO's record.

    def execute(self, stages: dict[str, tuple[Stage, Config]]) -> None:
        """Empties `stages` as it goes, so that each one's models are freed for the next."""
        hide_brief_progress_bars()
        names = list(stages)
        with self.run.locked():
            config = stages[names[0]][1]
            is_own_data = bool(self.splits and check_split(self.run, self.splits, config))

            @cache
            def remember() -> None:
                save_config(self.run, config, names, keeps_data=not is_own_data)
                if self.splits and is_own_data:
                    save_split(self.run, self.splits)

            if "grpo" in names[1:]:
                require_sound_reward(stages["grpo"][1], self.run, self.accept_changes, names)
            for number, name in enumerate(names, 1):
                title = f"[{number}/{len(names)}] {name}"
                if name == "grpo":
                    require_sound_reward(stages[name][1], self.run, self.accept_changes)
                self._execute_one(name, title, *stages.pop(name), remember)
                if is_main_process():
                    self.after(name, self.run)
                release_memory()

    def _execute_one(
        self, name: str, title: str, stage: Stage, config: Config, remember: Callable[[], None]
    ) -> None:
        folder, fingerprint = self.run.stage(name), stage.fingerprint()
        is_needed = self.is_needed(name, folder, fingerprint, config)
        _wait_for_all_ranks()  # Every rank must decide before the first one writes.
        if not is_needed:
            logger.info(f"{title}: already finished.")
            return
        logger.info(f"\n{title}")
        remember()
        folder.accept(self.upgrades if name == "grpo" else ())
        folder.start(fingerprint)
        if is_main_process() or TABLE[name].on_every_rank:
            self._complete(name, stage, fingerprint, folder)
        _wait_for_all_ranks()

    def _complete(
        self, name: str, stage: Stage, fingerprint: Fingerprint, folder: StageFolder
    ) -> None:
        if is_main_process() and folder.unanswered and name in MAKE_THE_REWARD:
            for later in _built_on(name):
                self.run.stage(later).reopen()
        with collecting_incomplete() as found:
            counts = stage.execute()._asdict()
        missed = 0 if name == "grpo" else len(found)  # It waits out an outage by itself.
        folder.finish(fingerprint, {key: n for key, n in counts.items() if n is not None}, missed)
        if name in ("grpo", "eval") and is_main_process() and self.run.stage("grpo").finished:
            write_model_card(self.run)
        if missed:
            logger.warning(
                f"{name} is incomplete: {missed} answers were lost to an outage. "
                "Run the same command again, and it asks only for those."
            )

    def is_needed(
        self, name: str, folder: StageFolder, fingerprint: Fingerprint, config: Config
    ) -> bool:
        grpo = self.run.stage("grpo")
        is_under_way = grpo.last_checkpoint and not grpo.finished
        is_measured = name in ("select", "audit") and folder.finished
        had_none = is_measured and "reward_model" not in folder.record()["models"]
        if had_none and not config.reward_model.model:  # The run may have trained one since.
            fingerprint = fingerprint.without("reward_model")
        if name == "audit" and folder.finished:  # Nothing is built on it, and it is kept.
            audited = folder.record()["inputs"]["rules"]
            if audited != fingerprint.inputs["rules"]:
                return True
            if (
                self.run.audited_rules.exists()
                and RuleSet.load(self.run.audited_rules).hash != audited
            ):
                logger.warning(
                    f"{self.run.audited_rules} only records what was audited, so its edits are "
                    f"not used. Make them in {config.rules}."
                )
        is_new = not folder.finished or folder.differs(fingerprint)
        if name == "rm" and config.reward_model.model and is_under_way and is_new:
            if self.accept_changes:  # A ready one is only standardised, so no training is lost.
                return True
            raise UsageError(
                f"{grpo.path} has checkpoints made with another reward model than "
                f"{config.reward_model.model}, or other data for it. "
                "To resume with the new reward, pass --accept-changes."
            )
        if (
            name == "rm" and not is_new and not grpo.has_work
        ):  # It may never have been standardised.
            is_raw = Calibration.load(self.run.calibration) == Calibration()
            return is_raw or bool(folder.unanswered)
        is_needed = folder.needs_running(fingerprint, accept_changes=self.accept_changes)
        is_settled = name in MAKE_THE_REWARD and folder.unanswered and grpo.has_work
        return is_needed and not is_settled


def _built_on(name: str) -> list[str]:
    """The stages before GRPO that read the rules which this one writes."""
    between = STAGES[STAGES.index(name) + 1 : STAGES.index("grpo")]
    return [each for each in between if "rules" in TABLE[each].reads]


def _wait_for_all_ranks() -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.barrier()
