"""The table of stages. Running, skipping, dry runs, `--stage` and the next step all read it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol

from autorule.core.config import Config
from autorule.core.run import Fingerprint, Run
from autorule.rules import RuleSet


class Stage(Protocol):
    """Built from a config, the splits and the run. That checks settings, and loads no weights."""

    def fingerprint(self) -> Fingerprint:
        """Called once the stages before it have finished."""

    def execute(self) -> Any:
        """Do the work. Returns a named tuple that counts its rows, drops and failures."""


@dataclass(frozen=True)
class Entry:
    name: str
    command: str
    builder: str  # Imported on first use, since most bring torch with them.
    settings: tuple[str, ...]  # Sections of the config.
    reads: tuple[str, ...]
    writes: str  # Its result, in the run's folder of its name.
    is_wanted: Callable[[Config], object]
    is_opt_in: bool = False
    on_every_rank: bool = False  # TRL's trainers are shared among ranks; extraction refuses to be.

    def build(self, *arguments: Any) -> Any:
        return resolve_name(f"autorule.{self.builder}")(*arguments)

    def result(self, run: Run) -> Path:
        return run.stage(self.name).path / self.writes


def _is_selected(config: Config) -> bool:
    return bool(config.rules and RuleSet.load(config.rules).selection)


_REWARD = ("judge", "reward_model", "reward")
_ENTRIES = [
    Entry(
        "extract", command="extract", builder="extraction.stage:Extraction",
        settings=("extract", "teacher"), reads=("pairs",), writes="rules.yaml",
        is_wanted=lambda config: config.rules is None, on_every_rank=True,
    ),
    Entry(
        "sft", command="train", builder="training.sft:Sft",
        settings=("sft", "policy"), reads=("pairs",), writes="model",
        is_wanted=lambda config: config.sft.enabled, on_every_rank=True,
    ),
    Entry(
        "rm", command="train", builder="training.reward_model:RewardModelling",
        settings=("rm", "reward_model"), reads=("pairs", "sft"), writes="model",
        is_wanted=lambda config: config.rm.enabled or config.reward_model.model,
        on_every_rank=True,
    ),
    Entry(
        "select", command="select", builder="pipeline.refinement:build",
        settings=("select", *_REWARD), reads=("pairs", "rules", "rm"), writes="rules.yaml",
        is_wanted=lambda config: config.select.enabled and not _is_selected(config),
    ),
    Entry(
        "audit", command="audit", builder="audit.stage:Audit",
        settings=("audit", *_REWARD), reads=("pairs", "rules", "rm"), writes="metrics.json",
        is_wanted=lambda config: config.audit.enabled,
    ),
    Entry(
        "distill", command="train", builder="training.distill_stage:Distillation",
        settings=("distill", "policy", "grpo", "judge", "reward"), reads=("pairs", "rules", "sft"),
        writes="model", is_wanted=lambda config: config.distill.enabled, is_opt_in=True,
    ),
    Entry(
        "grpo", command="train", builder="training.grpo:Grpo",
        settings=("grpo", "policy", "second_judge", "distill", *_REWARD),
        reads=("pairs", "rules", "sft", "rm", "distill"), writes="model",
        is_wanted=lambda config: True, on_every_rank=True,
    ),
    Entry(
        "eval", command="eval", builder="evaluation.stage:Evaluation",
        settings=("eval", "evaluator", *_REWARD), reads=("pairs", "rules", "sft", "rm", "grpo"),
        writes="metrics.json", is_wanted=lambda config: True,
    ),
]  # fmt: skip
TABLE = {entry.name: entry for entry in _ENTRIES}
TRAINING = [entry.name for entry in _ENTRIES if entry.command == "train"]


def next_after(name: str, run: Run) -> Entry | None:
    """The first later stage that needs rules, and that the run has not finished."""
    later = [entry for entry in _ENTRIES[list(TABLE).index(name) + 1 :] if not entry.is_opt_in]
    return next((e for e in later if "rules" in e.reads and not run.stage(e.name).finished), None)
