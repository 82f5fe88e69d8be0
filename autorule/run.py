"""The run directory: where each file lives, and which stages are finished."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from autorule.config import Config, ModelConfig
from autorule.console import is_main_process
from autorule.errors import UsageError
from autorule.files import (
    check_format,
    digest,
    dump_yaml,
    parse_json,
    read_text,
    write_atomic,
    write_json,
)

FORMAT = 1

_LIBRARIES = ("autorule", "torch", "transformers", "trl", "peft", "accelerate", "datasets")


@dataclass(frozen=True)
class Recipe:
    """All that decides a stage's result. A finished stage with the same recipe is skipped."""

    settings: dict[str, Any]
    inputs: Mapping[str, str | None]
    models: Mapping[str, str | None]
    seed: int

    def as_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(vars(self)))

    @property
    def hash(self) -> str:
        return digest(self.as_json())


class StageFolder:
    """One stage's files. `stage.json` is written last, and marks the stage as finished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.checkpoints = path / "checkpoints"
        self.metrics_log = path / "metrics.jsonl"
        self.metrics = path / "metrics.json"
        self._marker = path / "stage.json"
        self._attempt = path / "started.json"

    @property
    def finished(self) -> bool:
        return self._marker.exists()

    @property
    def last_checkpoint(self) -> Path | None:
        """The newest whole one. The trainer writes its state file last."""
        whole = [state.parent for state in self.checkpoints.glob("checkpoint-*/trainer_state.json")]
        return max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)

    def record(self) -> dict[str, Any]:
        return _read_record(self._marker)

    def needs_running(self, recipe: Recipe) -> bool:
        """False if it finished with this recipe. Refuses to mix work from two recipes."""
        if self.finished:
            self._require_same(self.record(), recipe, "was made")
            return False
        if self._attempt.exists() and self.last_checkpoint:
            self._require_same(_read_record(self._attempt), recipe, "has checkpoints made")
        return True

    def start(self, recipe: Recipe) -> None:
        self._started = time.monotonic()
        if is_main_process():
            write_json(self._attempt, {"format": FORMAT, **recipe.as_json()})

    def finish(self, recipe: Recipe, counts: dict[str, int]) -> None:
        if not is_main_process():
            return
        record = {
            "format": FORMAT,
            "hash": recipe.hash,
            **recipe.as_json(),
            "libraries": {name: metadata.version(name) for name in _LIBRARIES},
            "counts": counts,
            "seconds": round(time.monotonic() - self._started, 1),
        }
        write_json(self._marker, record)
        self._attempt.unlink()

    def _require_same(self, record: dict[str, Any], recipe: Recipe, state: str) -> None:
        wanted = recipe.as_json()
        before = _flatten({key: record.get(key) for key in wanted})
        after = _flatten(wanted)
        changes = [
            f"  {key.removeprefix('settings.')}: "
            f"{before.get(key, 'default')} -> {after.get(key, 'default')}"
            for key in sorted(before.keys() | after.keys())
            if before.get(key) != after.get(key)
        ]
        if changes:
            fix = f"Choose another --out, or delete {self.path} to run this stage again."
            raise UsageError(
                "\n".join([f"{self.path} {state} with other settings:", *changes, fix])
            )


class Run:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.extracted_rules = self.path / "extract" / "rules.yaml"
        self.pinned_rules = self.path / "grpo" / "rules.yaml"
        self.calibration = self.path / "rm" / "calibration.json"
        self.eval_outputs = self.path / "eval" / "outputs.jsonl"

    def stage(self, name: str) -> StageFolder:
        return StageFolder(self.path / name)

    def starting_policy(self, config: Config) -> ModelConfig:
        """What GRPO starts from: this run's SFT model, or else the policy that is named."""
        sft = self.stage("sft")
        if config.sft.enabled and sft.finished:
            return ModelConfig(model=str(sft.model))
        return config.policy

    def save_config(self, config: Config) -> None:
        if is_main_process():
            write_atomic(self.config, dump_yaml(config.model_dump(mode="json")))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second command out. The system frees the lock when its holder dies."""
        if not is_main_process():
            yield
            return
        if self.path.is_file():
            raise UsageError(f"{self.path} is a file. Give --out a directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UsageError(
                f"Another command is writing to {self.path}. Wait for it, or choose another --out."
            ) from None
        with held:
            yield


def load_config(file: str | Path | None, overrides: Mapping[str, Any]) -> Config:
    """Like `Config.load`, but a run's own config refers to that run, wherever it has moved."""
    own: dict[str, Any] = {}
    run = Run(Path(file or "").parent)
    if file and Path(file).name == run.config.name and any(run.path.glob("*/stage.json")):
        own["out"] = run.path
        if run.stage("grpo").finished:
            own["rules"] = run.pinned_rules
    return Config.load(file, {**own, **overrides})


def _read_record(path: Path) -> dict[str, Any]:
    record = parse_json(read_text(path), str(path))
    check_format(record.get("format"), FORMAT, path)
    return record


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
