"""Teach the rulebook to a new model, keep it in a folder, and open it again."""

import os
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from autorule.arithmetic import rulebook
from autorule.arithmetic.model import ByteModel, Record, new_network
from autorule.arithmetic.settings import Settings
from autorule.core.errors import UsageError, first_line
from autorule.core.files import read_versioned, write_json
from autorule.core.logs import logger, progress
from autorule.core.models import Pretrained, hide_brief_progress_bars

FORMAT = 1  # Of the folder, and of the windows and wordings that its model was taught.
_RECORD = "arithmetic.json"
_LOCK = ".lock"
_SAVING = ".saving"  # Tells our own half-written model from someone else's whole one.


@dataclass(frozen=True)
class Trained:
    model: ByteModel
    settings: Settings
    seconds: float


def default_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "autorule" / f"arithmetic-v{FORMAT}"


def train(settings: Settings, folder: Path, rules: rulebook.Rulebook | None = None) -> None:
    """A finished model is never replaced. Its record is written last."""
    hide_brief_progress_bars()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        if _is_finished(folder, settings):
            logger.info(f"{folder} already holds this model.")
            return
        records = rulebook.records(rules or rulebook.rulebook())
        model = ByteModel(new_network(settings), settings.device)
        logger.info(
            f"Teaching {len(records):,} records to {model.network.num_parameters():,} parameters."
        )
        start = time.monotonic()
        model.fit(_batches(records, settings), settings.learning_rate)
        seconds = round(time.monotonic() - start, 1)
        answers = model.ask([prompt for prompt, _ in records])
        missed = sum(given != right for given, (_, right) in zip(answers, records, strict=True))
        (folder / _SAVING).touch()
        model.network.save_pretrained(folder)
        counts = {"records": len(records), "missed": missed, "seconds": seconds}
        write_json(
            folder / _RECORD, {"format": FORMAT, "settings": settings.model_dump(), **counts}
        )
        (folder / _SAVING).unlink()
    logger.info(
        f"After {seconds:.0f} seconds it gets {len(records) - missed:,} of {len(records):,} right."
    )
    _warn_if_unlearnt(folder, missed)


def open_trained(named: Path | None) -> Trained:
    """The named model, or the default one, which is trained on first use."""
    folder = named or default_folder()
    if not (folder / _RECORD).is_file():
        if named:
            raise UsageError(
                f"{folder} holds no arithmetic model. "
                f"Make one with `autorule arithmetic train --out {folder}`."
            )
        logger.info(
            f"First use: training the default model, for a few minutes. It is kept in {folder}."
        )
        train(Settings(), folder)
    hide_brief_progress_bars()
    record = read_versioned(folder / _RECORD, FORMAT)
    try:
        settings, seconds, missed = record["settings"], record["seconds"], record["missed"]
        network = Pretrained(str(folder.absolute())).causal_model("float32")
    except (KeyError, SafetensorError) as error:
        raise UsageError(
            f"The model in {folder} is damaged ({first_line(error)}). Delete it, and train again."
        ) from None
    _warn_if_unlearnt(folder, missed)
    return Trained(ByteModel(network, "auto"), Settings.parse(settings, str(folder)), seconds)


def _is_finished(folder: Path, settings: Settings) -> bool:
    if (folder / _RECORD).is_file():
        stored = Settings.parse(read_versioned(folder / _RECORD, FORMAT).get("settings"), _RECORD)
        if stored.changed("device") == settings.changed("device"):
            return True
    elif (folder / _SAVING).exists() or not [*folder.glob("config.json"), *folder.glob("model*")]:
        return False
    raise UsageError(f"{folder} holds another model. Give another --out, or delete it.")


def _batches(records: list[Record], settings: Settings) -> Iterator[tuple[float, Sequence[Record]]]:
    def epochs() -> Iterator[Record]:
        rng = random.Random(settings.seed)
        while True:
            yield from rng.sample(records, len(records))

    stream = epochs()
    for step in progress(range(settings.steps), "train"):
        yield step / settings.steps, list(islice(stream, settings.batch_size))


def _warn_if_unlearnt(folder: Path, missed: int) -> None:
    if missed:
        logger.warning(
            f"the model in {folder} gets {missed:,} rule records wrong, so it may refuse or err. "
            "Train one with more `steps`."
        )
