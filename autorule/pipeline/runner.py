"""Run built stages in order under the run's lock, skipping those that are already finished."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache

from autorule.core import gaps
from autorule.core.config import Config
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.logs import is_main_process, logger
from autorule.core.models import hide_brief_progress_bars, release_memory
from autorule.core.run import STAGES, Recipe, Run, StageFolder
from autorule.data import Splits
from autorule.pipeline.settings import check_split, save_config, save_split
from autorule.pipeline.stages import TABLE, Stage
from autorule.report import write_model_card
from autorule.rules import RuleSet

_MAKE_THE_REWARD = ("extract", "select", "distill")


@dataclass(frozen=True)
class Runner:
    run: Run
    splits: Splits | None  # None where the stage reads no pairs of the run's.
    after: Callable[[str, Run], None] = lambda name, run: None
    accept_changes: bool = False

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

            untried: set[str] = set()  # Stages whose gaps, if any, have had no second chance.
            for number, name in enumerate(names, 1):
                title = f"[{number}/{len(names)}] {name}"
                if name == "grpo":
                    self._require_whole_rules(untried)
                if not self.run.stage(name).finished:
                    untried.add(name)
                self._execute_one(name, title, *stages.pop(name), remember)
                if is_main_process():
                    self.after(name, self.run)
                release_memory()

    def _execute_one(
        self, name: str, title: str, stage: Stage, config: Config, remember: Callable[[], None]
    ) -> None:
        folder, recipe = self.run.stage(name), stage.recipe()
        is_needed = self.is_needed(name, folder, recipe, config)
        _wait_for_all_ranks()  # Every rank must decide before the first one writes.
        if not is_needed:
            logger.info(f"{title}: already finished.")
            return
        logger.info(f"\n{title}")
        remember()
        folder.start(recipe)
        if is_main_process() or TABLE[name].on_every_rank:
            self._complete(name, stage, recipe, folder)
        _wait_for_all_ranks()

    def _complete(self, name: str, stage: Stage, recipe: Recipe, folder: StageFolder) -> None:
        if is_main_process() and folder.gaps and name in _MAKE_THE_REWARD:
            for later in _built_on(name):
                self.run.stage(later).reopen()
        with gaps.collected() as found:
            counts = stage.execute()._asdict()
        missed = 0 if name == "grpo" else len(found)  # It waits out an outage by itself.
        folder.finish(recipe, {key: n for key, n in counts.items() if n is not None}, missed)
        if name in ("grpo", "eval") and is_main_process() and self.run.stage("grpo").finished:
            write_model_card(self.run)
        if missed:
            logger.warning(
                f"{name} is incomplete: {missed} answers were lost to an outage. "
                "Run the same command again, and it asks only for those."
            )

    def _require_whole_rules(self, untried: Collection[str]) -> None:
        """Training cannot be mended afterwards. Gaps that outlast a rerun must not block it."""
        for name in _MAKE_THE_REWARD:
            if self.run.stage(name).gaps and not self.run.stage("grpo").has_work:
                if name in untried:
                    raise AutoRuleError(
                        f"GRPO has not begun, since {name} is incomplete. Run the command again."
                    )
                logger.warning(f"{name} is still incomplete, and GRPO trains on what it has.")

    def is_needed(self, name: str, folder: StageFolder, recipe: Recipe, config: Config) -> bool:
        grpo = self.run.stage("grpo")
        is_under_way = grpo.last_checkpoint and not grpo.finished
        is_measured = name in ("select", "audit") and folder.finished
        had_none = is_measured and "reward_model" not in folder.record()["models"]
        if had_none and not config.reward_model.model:  # The run may have trained one since.
            recipe = recipe.without("reward_model")
        if name == "audit" and folder.finished:  # Nothing is built on it, and it is kept.
            audited = folder.record()["inputs"]["rules"]
            if audited != recipe.inputs["rules"]:
                return True
            if (
                self.run.audited_rules.exists()
                and RuleSet.load(self.run.audited_rules).hash != audited
            ):
                logger.warning(
                    f"{self.run.audited_rules} only records what was audited, so its edits are "
                    f"not used. Make them in {config.rules}."
                )
        is_new = not folder.finished or folder.differs(recipe)
        if name == "rm" and config.reward_model.model and is_under_way and is_new:
            if self.accept_changes:  # A ready one is only standardised, so no training is lost.
                return True
            raise UsageError(
                f"{grpo.path} has checkpoints made with another reward model than "
                f"{config.reward_model.model}, or other data for it. "
                "To resume with the new reward, pass --accept-changes."
            )
        is_needed = folder.needs_running(recipe, accept_changes=self.accept_changes)
        is_settled = name in _MAKE_THE_REWARD and folder.gaps and grpo.has_work
        return is_needed and not is_settled


def _built_on(name: str) -> list[str]:
    """The stages before GRPO that read the rules which this one writes."""
    between = STAGES[STAGES.index(name) + 1 : STAGES.index("grpo")]
    return [each for each in between if "rules" in TABLE[each].reads]


def _wait_for_all_ranks() -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.barrier()
