"""Read a winner column. A swapped winner trains the model backwards, so nothing is guessed."""

import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from autorule.core.errors import UsageError
from autorule.data.pairs import Dropped

_SIDE = re.compile(
    r"(?:(?:model|response|output|text|answer|option|reply|completion|assistant)_?)?"
    r"(?:(?P<a>a|1|left|first)|(?P<b>b|2|right|second))(?:_(?:is_)?(?:better|wins|won))?|"
    r"(?P<tie>(?:tie|draw|both|equal|same|neither)\w*)"
)


class AmbiguousError(UsageError):
    """The whole column is in doubt, so skipping this row would not help."""


def plain(name: Any) -> str:
    """A column name or a label without its case, spacing and punctuation."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[AB]$)", "_", str(name))
    return re.sub(r"[\W_]+", "_", spaced.lower()).strip("_")


def number(value: Any) -> float | None:
    """Sheets give numbers as text, perhaps with a decimal comma."""
    text = str(value).strip().lower().replace(",", ".").replace("\u2212", "-")
    try:
        found = float({"true": "1", "yes": "1", "false": "0", "no": "0"}.get(text, text))
    except ValueError:
        return None
    return found if math.isfinite(found) else None


def by_margin(margin: float | None) -> bool:
    """Did the first side win? `margin` is how far it is ahead."""
    if not margin:
        raise Dropped("with no label" if margin is None else "tied")
    return margin > 0


def two_readings(where: str, column: str, value: Any) -> AmbiguousError:
    return AmbiguousError(
        f"{where}: {column} is {value}, which could mean that either reply won. Say what it holds "
        "when the first wins and when the second does, as in --map a_wins=0 --map b_wins=1."
    )


class WinnerColumn:
    def __init__(self, mapping: Mapping[str, str]) -> None:
        stated = {"a_wins": "a", "b_wins": "b", "tie": "tie"}
        self._stated = {_key(mapping[key]): side for key, side in stated.items() if key in mapping}
        for value, side in list(self._stated.items()):
            if len(self._stated) == 1 and value in (0, 1) and side != "tie":
                self._stated[1 - value] = "b" if side == "a" else "a"
        self._unsettled: AmbiguousError | None = None
        self._counts_to_two = False

    def first_won(
        self, row: dict[str, Any], column: str, sides: tuple[str, str], where: str
    ) -> bool:
        value = row[column]
        if value is None or not str(value).strip() or str(value) == "nan":
            raise Dropped("with no label")
        side = self._stated.get(_key(value)) or self._side(row, column, sides, where)
        return by_margin({"a": 1, "b": -1, "tie": 0}[side])

    def finish(self) -> None:
        """A 1 is the first reply only where the column also holds a 2."""
        if self._unsettled and not self._counts_to_two:
            raise self._unsettled

    def _side(self, row: dict[str, Any], column: str, sides: tuple[str, str], where: str) -> str:
        value, label = row[column], _key(row[column])
        named = dict(zip("ab", sides, strict=True))
        if not {"a", "b"} & set(self._stated.values()):
            for side, name in named.items():
                if label == name or (name[-1].isdigit() and label == int(name[-1])):
                    return side
            if isinstance(label, float):
                if label not in (1, 2) or sides[0][-1].isdigit():
                    raise two_readings(where, column, value)
                self._counts_to_two |= label == 2
                self._unsettled = self._unsettled or two_readings(where, column, value)
                return "a" if label == 1 else "b"
        match = _SIDE.fullmatch(str(label))
        if match and (match["tie"] or not sides[0].endswith("0")):
            return str(match.lastgroup)
        # The winner's own text, or its model's name.
        fits = [
            side for side, name in named.items() if value in (row[name], row.get(f"model_{side}"))
        ]
        if fits:
            return fits[0] if len(fits) == 1 else "tie"
        raise UsageError(
            f"{where}: {column} is {reprlib.repr(value)}, which names neither reply. Fix it, or "
            "say what it means with --map a_wins=VALUE, b_wins=VALUE or tie=VALUE."
        )


def _key(value: Any) -> Any:
    return plain(value) if (found := number(value)) is None else found
