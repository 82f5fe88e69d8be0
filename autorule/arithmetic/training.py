"""Every rule that the model is taught, and how a new model learns them and is kept.

No window holds more than one digit of any number.
"""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from autorule.arithmetic.gate import BLANK, WORDINGS, Window
from autorule.arithmetic.model import ByteModel, Record, new_network
from autorule.arithmetic.settings import Settings
from autorule.core.errors import UsageError, first_line
from autorule.core.files import read_versioned, user_cache, write_json
from autorule.core.logs import logger, progress
from autorule.core.models import Pretrained, hide_brief_progress_bars

Rulebook = dict[Window, str]

_DIGITS = range(10)
_ORDERS = "<=>"

FORMAT = 1  # Of the folder, and of the windows and wordings that its model was taught.
_RECORD = "arithmetic.json"
_LOCK = ".lock"
_SAVING = ".saving"  # Tells our own half-written model from someone else's whole one.


def rulebook() -> Rulebook:
    return _columns() | _facts() | _regrouping() | _comparison() | _signs() | _cross_product()


def records(rules: Rulebook) -> list[tuple[str, str]]:
    """Prompts and their answers."""
    return [
        (window.prompt(wording), answer)
        for window, answer in rules.items()
        for wording in range(WORDINGS)
    ]


def _columns() -> Rulebook:
    """A column's digits become the symbols a and b, and a blank place becomes a zero."""
    rules = {}
    for upper, lower in product([*map(str, _DIGITS), BLANK], repeat=2):
        shape = f"{BLANK if upper == BLANK else 'a'} {BLANK if lower == BLANK else 'b'}"
        rules[Window("map", f"{upper} {lower}")] = shape
        rules[Window("align", shape)] = shape.replace(BLANK, "0")
    return rules


def _facts() -> Rulebook:
    rules = {}
    for a, b in product(_DIGITS, repeat=2):
        rules[Window("add", f"{a} {b}")] = f"{a + b:02}"
        rules[Window("sub", f"{a} {b}")] = f"{a - b:+}"
        rules[Window("mul", f"{a} {b}")] = f"{a * b:02}"
    return rules


def _regrouping() -> Rulebook:
    carry = {Window("carry", str(digit)): f"{digit + 1:02}" for digit in _DIGITS}
    borrow = {Window("borrow", f"-{short}"): str(10 - short) for short in _DIGITS[1:]}
    lend = {Window("lend", str(digit)): f"{digit - 1:+}" for digit in _DIGITS}
    return carry | borrow | lend


def _comparison() -> Rulebook:
    rules = {}
    for a, b in product(_DIGITS, repeat=2):
        rules[Window("cmp", f"{a} {b}")] = "<" if a < b else ">" if a > b else "="
    for higher, lower in product(_ORDERS, repeat=2):
        rules[Window("order", f"{higher} {lower}")] = lower if higher == "=" else higher
    return rules


def _signs() -> Rulebook:
    """From the signs, and which of a and b is larger, to one operation on their sizes."""
    rules = {}
    for first, second in product("+-", repeat=2):
        rules[Window("sign", f"{first}a*{second}b")] = f"{'+' if first == second else '-'}(a*b)"
        for operator, order in product("+-", _ORDERS):
            added = "+" if operator == second else "-"
            if first == added:
                plan = f"{first}(a+b)"
            else:
                plan = f"{added}(b-a)" if order == "<" else f"{first}(a-b)"
            rules[Window("sign", f"{first}a{operator}{second}b {order}")] = plan
    return rules


def _cross_product() -> Rulebook:
    """The components of (a, b, c) x (d, e, f)."""
    components = {"x": "b*f-c*e", "y": "c*d-a*f", "z": "a*e-b*d"}
    return {Window("cross", axis): expansion for axis, expansion in components.items()}


@dataclass(frozen=True)
class Trained:
    model: ByteModel
    settings: Settings
    seconds: float


def default_folder() -> Path:
    return user_cache() / f"arithmetic-v{FORMAT}"


def train(settings: Settings, folder: Path, rules: Rulebook | None = None) -> None:
    """A finished model is never replaced. Its record is written last."""
    hide_brief_progress_bars()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        if _is_finished(folder, settings):
            logger.info(f"{folder} already holds this model.")
            return
        taught = records(rules or rulebook())
        model = ByteModel(new_network(settings), settings.device)
        logger.info(
            f"Teaching {len(taught):,} records to {model.network.num_parameters():,} parameters."
        )
        start = time.monotonic()
        model.fit(_batches(taught, settings), settings.learning_rate)
        seconds = round(time.monotonic() - start, 1)
        answers = model.ask([prompt for prompt, _ in taught])
        missed = sum(given != right for given, (_, right) in zip(answers, taught, strict=True))
        (folder / _SAVING).touch()
        model.network.save_pretrained(folder)
        counts = {"records": len(taught), "missed": missed, "seconds": seconds}
        write_json(
            folder / _RECORD, {"format": FORMAT, "settings": settings.model_dump(), **counts}
        )
        (folder / _SAVING).unlink()
    logger.info(
        f"After {seconds:.0f} seconds it gets {len(taught) - missed:,} of {len(taught):,} right."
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


def _batches(taught: list[Record], settings: Settings) -> Iterator[tuple[float, Sequence[Record]]]:
    def epochs() -> Iterator[Record]:
        rng = random.Random(settings.seed)
        while True:
            yield from rng.sample(taught, len(taught))

    stream = epochs()
    for step in progress(range(settings.steps), "train"):
        yield step / settings.steps, list(islice(stream, settings.batch_size))


def _warn_if_unlearnt(folder: Path, missed: int) -> None:
    if missed:
        logger.warning(
            f"the model in {folder} gets {missed:,} rule records wrong, so it may refuse or err. "
            "Train one with more `steps`."
        )
