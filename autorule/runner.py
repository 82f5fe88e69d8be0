"""Run built stages in order under the run's lock, skipping those that are already finished."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from autorule.config import Config
from autorule.console import is_main_process, say
from autorule.errors import UsageError
from autorule.models import hide_brief_progress_bars, release_memory
from autorule.run import Recipe, Run, StageFolder


class Stage(Protocol):
    """Building one checks its settings and loads no weights."""

    def recipe(self) -> Recipe:
        """Called once the stages before it have finished."""
        ...

    def execute(self) -> dict[str, int]:
        """Do the work; return counts of rows, drops and failures."""
        ...


@dataclass(frozen=True)
class Runner:
    run: Run
    after: Callable[[str, Run], None] = lambda name, run: None
    saves_config: bool = True
    accept_changes: bool = False

    def execute(self, stages: dict[str, tuple[Stage, Config]]) -> None:
        """Empties `stages` as it goes, so that each one's models are freed for the next."""
        hide_brief_progress_bars()
        names = list(stages)
        with self.run.locked():
            for number, name in enumerate(names, 1):
                self._execute_one(name, f"[{number}/{len(names)}] {name}", *stages.pop(name))
                if is_main_process():
                    self.after(name, self.run)
                release_memory()

    def _execute_one(self, name: str, title: str, stage: Stage, config: Config) -> None:
        folder, recipe = self.run.stage(name), stage.recipe()
        is_needed = self._is_needed(name, folder, recipe, config)
        _wait_for_all_ranks()  # Every rank must decide before the first one writes.
        if not is_needed:
            say(f"{title}: already finished.")
            return
        say(f"\n{title}")
        if self.saves_config:
            self.run.save_config(config)
        folder.start(recipe)
        folder.finish(recipe, stage.execute())
        _wait_for_all_ranks()

    def _is_needed(self, name: str, folder: StageFolder, recipe: Recipe, config: Config) -> bool:
        grpo = self.run.stage("grpo")
        is_under_way = grpo.last_checkpoint and not grpo.finished
        if name == "rm" and config.reward_model.model and is_under_way and folder.differs(recipe):
            if self.accept_changes:  # A ready one is only standardised, so no training is lost.
                return True
            raise UsageError(
                f"{grpo.path} has checkpoints made with another reward model than "
                f"{config.reward_model.model}, or other data for it. "
                "To resume with the new reward, pass --accept-changes."
            )
        return folder.needs_running(recipe, accept_changes=self.accept_changes)


def _wait_for_all_ranks() -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.barrier()
