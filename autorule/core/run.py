"""The run directory: where each file lives, which stages are finished, and who may write to it."""

import json
import os
import re
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from autorule.core import migrations
from autorule.core.config import Config, ModelConfig
from autorule.core.errors import UsageError
from autorule.core.files import digest, read_versioned, safe_name, write_json
from autorule.core.logs import is_main_process, logger, process_count

FORMAT = 1
STAGES = ("extract", "sft", "rm", "select", "audit", "distill", "grpo", "eval")
WHOLE_CHECKPOINT = "autorule.json"  # Written once every rank has finished saving.

# What may differ, with --accept-changes, between a checkpoint and the run that resumes from it.
_ACCEPTABLE = re.compile(r"(settings|models|inputs)\.(rules|reward|rm|judge|second_judge|distill)")

_LIBRARIES = ("autorule", "torch", "transformers", "trl", "peft", "accelerate", "datasets")

_HEARTBEAT_SECONDS = 2
_PATIENCE_SECONDS = 20
_SURELY_DEAD_SECONDS = 600


@dataclass(frozen=True)
class Fingerprint:
    """All that decides a stage's result. A finished stage with the same fingerprint is skipped."""

    settings: dict[str, Any]
    inputs: Mapping[str, str | None]
    models: Mapping[str, str | None]
    seed: int

    def extended(
        self,
        settings: Mapping[str, Any],
        inputs: Mapping[str, str | None],
        models: Mapping[str, str | None] | None = None,
    ) -> "Fingerprint":
        return Fingerprint(
            {**self.settings, **settings},
            {**self.inputs, **inputs},
            {**self.models, **(models or {})},
            self.seed,
        )

    def without(self, role: str) -> "Fingerprint":
        settings = {key: value for key, value in self.settings.items() if key != role}
        models = {key: value for key, value in self.models.items() if key != role}
        return Fingerprint(settings, self.inputs, models, self.seed)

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
        self.tensorboard = path / "tensorboard"
        self.stop_request = path.parent / "STOP"  # Unlike a signal, it reaches every node.
        self._marker = path / "stage.json"
        self._attempt = path / "started.json"
        self._accepted: list[str] = []

    @property
    def finished(self) -> bool:
        return self._marker.exists()

    @property
    def has_work(self) -> bool:
        return self.finished or self.last_checkpoint is not None

    @property
    def unanswered(self) -> int:
        """The calls that an outage left unanswered. The stage has a result, but runs again."""
        return self.record().get("incomplete", 0) if self.finished else 0

    @property
    def last_checkpoint(self) -> Path | None:
        """The newest whole one."""
        whole = [file.parent for file in self.checkpoints.glob(f"checkpoint-*/{WHOLE_CHECKPOINT}")]
        return max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)

    def record(self) -> dict[str, Any]:
        return _read_record(self._marker)

    def recorded(self) -> dict[str, Any]:
        """The fingerprint that it finished with, or else began with. Empty if it never began."""
        files = [file for file in (self._marker, self._attempt) if file.exists()]
        return _read_record(files[0]) if files else {}

    def needs_running(self, fingerprint: Fingerprint, *, accept_changes: bool = False) -> bool:
        """False if it finished whole with this fingerprint. Never mixes the work of two."""
        afresh = f"Choose another --out, or delete {self.path} to run this stage again."
        if self.finished:
            if changes := _changes(self.record(), fingerprint):
                raise _refusal(f"{self.path} was made", changes, afresh)
            return bool(self.unanswered)
        if self._attempt.exists() and (checkpoint := self.last_checkpoint):
            attempt = _read_record(self._attempt)
            changes = _changes(attempt, fingerprint)
            acceptable = all(map(_ACCEPTABLE.match, changes))
            if changes and not (accept_changes and acceptable):
                go_on = "To resume with the new reward, pass --accept-changes. " * acceptable
                raise _refusal(f"{self.path} has checkpoints made", changes, go_on + afresh)
            new = [f"after {checkpoint.name}, {change}" for change in changes.values()]
            self._accepted = attempt.get("accepted_changes", []) + new
        return True

    def accept(self, changes: Sequence[str]) -> None:
        """Record changes that the fingerprint does not show."""
        self._accepted = list(dict.fromkeys([*self._accepted, *changes]))

    def differs(self, fingerprint: Fingerprint) -> bool:
        return self.finished and bool(_changes(self.record(), fingerprint))

    def start(self, fingerprint: Fingerprint) -> None:
        self._started = time.monotonic()
        if is_main_process():
            write_json(self._attempt, self._describe(fingerprint))

    def finish(self, fingerprint: Fingerprint, counts: dict[str, int], unanswered: int = 0) -> None:
        if not is_main_process():
            return
        record = {
            **self._describe(fingerprint),
            "libraries": {name: metadata.version(name) for name in _LIBRARIES},
            "counts": counts,
            **({"incomplete": unanswered} if unanswered else {}),
            "processes": process_count(),
            "seconds": round(time.monotonic() - self._started, 1),
        }
        write_json(self._marker, record)
        self._attempt.unlink()

    def reopen(self) -> None:
        """Its saved calls stay."""
        self._marker.unlink(missing_ok=True)

    def _describe(self, fingerprint: Fingerprint) -> dict[str, Any]:
        accepted = {"accepted_changes": self._accepted} if self._accepted else {}
        return {"format": FORMAT, "hash": fingerprint.hash, **fingerprint.as_json(), **accepted}


def _read_record(file: Path) -> dict[str, Any]:
    return migrations.stage_record(read_versioned(file, FORMAT))


def _changes(record: dict[str, Any], fingerprint: Fingerprint) -> dict[str, str]:
    wanted = fingerprint.as_json()
    before, after = _flatten({key: record.get(key) for key in wanted}), _flatten(wanted)
    return {
        key: f"{key.removeprefix('settings.')}: "
        f"{before.get(key, 'default')} -> {after.get(key, 'default')}"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    }


def _refusal(subject: str, changes: dict[str, str], fix: str) -> UsageError:
    lines = [f"  {change}" for change in changes.values()]
    return UsageError("\n".join([f"{subject} with other settings:", *lines, fix]))


class Run:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.split = self.path / "split.json"
        self.extracted_rules = self.path / "extract" / "rules.yaml"
        self.selected_rules = self.path / "select" / "rules.yaml"
        self.audited_rules = self.path / "audit" / "rules.yaml"
        self.audit_verdicts = self.path / "audit" / "verdicts.jsonl"
        self.earlier_audits = self.path / "audit" / "earlier"
        self.rule_versions = self.path / "rules"
        self.pinned_rules = self.path / "grpo" / "rules.yaml"
        self.chosen_length = self.path / "grpo" / "length.json"
        self.warnings = self.path / "grpo" / "warnings.jsonl"
        self.samples = self.path / "grpo" / "samples"
        self.calibration = self.path / "rm" / "calibration.json"
        self.eval_rules = self.path / "eval" / "rules.yaml"
        self.eval_outputs = self.path / "eval" / "outputs.jsonl"
        self.eval_judgments = self.path / "eval" / "judgments.jsonl"
        self.explanation = self.path / "explanation.json"
        self.probe = self.path / "probe" / "hacks.json"
        self.report = self.path / "report.html"
        self.pack_record = self.path / "pack.json"  # These two are in a packed reward alone.
        self.packed_calibration = self.path / "calibration.json"

    @property
    def exists(self) -> bool:
        """A folder of the user's may hold a `config.yaml` too, so a stage must have begun."""
        return self.config.is_file() and any(self.stage(name).recorded() for name in STAGES)

    @property
    def has_work(self) -> bool:
        return any(each.has_work for each in map(self.stage, STAGES))

    @classmethod
    def pack_of(cls, config: Config) -> "Run | None":
        """The packed reward that a config's reward model, or else its rules, lie in."""
        paths = (Path(each) for each in (config.reward_model.model, config.rules) if each)
        folders = (cls(folder) for p in paths if p.is_absolute() for folder in p.parents[:2])
        return next((each for each in folders if each.pack_record.is_file()), None)

    def stage(self, name: str) -> StageFolder:
        return StageFolder(self.path / name)

    def refinement_round(self, number: int) -> Path:
        return self.path / "select" / f"round-{number}"

    def latest_rules(self) -> Path | None:
        """The last rule file that a finished stage made here."""
        made = {"select": self.selected_rules, "extract": self.extracted_rules}
        return next((file for name, file in made.items() if self.stage(name).finished), None)

    def starting_policy(self, config: Config) -> ModelConfig:
        """What GRPO starts from: this run's SFT model, or else the policy that is named."""
        sft = self.stage("sft")
        if config.sft.enabled and sft.finished:
            return ModelConfig(model=str(sft.model))
        return config.policy

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second command out."""
        if not is_main_process():
            yield
            return
        if self.path.is_file():
            raise UsageError(f"{self.path} is a file. Give --out a directory.")
        with exclusive(self.path):
            yield


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """A file lock for this host, which dies with its holder, and a heartbeat for other hosts.

    One file lock for all would not do: a network file system can keep a dead host's for good.
    """
    host = safe_name(socket.gethostname())
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / f".lock-{host}").acquire(blocking=False)
    except Timeout:
        raise _busy(folder, host) from None
    with held, _heartbeat(folder / f".alive-{host}") as own:
        # After our own has begun, so that two hosts that start together cannot both go on.
        for other in set(folder.glob(".alive-*")) - {own}:
            if _is_beating(other):
                raise _busy(folder, other.name.removeprefix(".alive-"))
            other.unlink(missing_ok=True)
        yield


@contextmanager
def _heartbeat(file: Path) -> Iterator[Path]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(file)

    file.touch()
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield file
    finally:
        done.set()
        file.unlink(missing_ok=True)


def _is_beating(file: Path) -> bool:
    """Watched for a change, since two hosts' clocks need not agree."""

    def last_beat() -> float:
        with file.open() as opened:  # Opening makes NFS fetch the time afresh.
            return os.fstat(opened.fileno()).st_mtime

    with suppress(FileNotFoundError):
        if time.time() - (first := last_beat()) < _SURELY_DEAD_SECONDS:
            logger.info(f"Another host was writing to {file.parent}. Checking that it has stopped.")
            for _ in range(_PATIENCE_SECONDS):
                time.sleep(1)
                if last_beat() != first:
                    return True
    return False


def _busy(folder: Path, host: str) -> UsageError:
    return UsageError(
        f"Another command is writing to {folder}, on {host}. Wait for it, or choose another --out."
    )
