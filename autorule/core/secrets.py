"""Keep the keys that a request's `extra_body` may hold out of files and messages."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from autorule.core.errors import UsageError

_NAME = re.compile(
    r"(^|[_-])(api_?key|(api|access|auth|secret|private|subscription)[_-]?(key|token)|"
    r"secret|password|authorization|credentials?)$|^(key|token|\w+_api_key|hf_token)$",
    re.IGNORECASE,
)
_VALUE = re.compile(r"(Bearer |sk-|hf_|gsk_|xai-|AIza)\S{8,}")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_OMIT = object()

Path = tuple[str, ...]


def _changed(value: Any, change: Callable[[Path, str], Any], path: Path = ()) -> Any:
    if isinstance(value, dict):
        found = {key: _changed(each, change, (*path, str(key))) for key, each in value.items()}
        return {key: each for key, each in found.items() if each is not _OMIT}
    if isinstance(value, list):
        found = {at: _changed(each, change, (*path, str(at))) for at, each in enumerate(value)}
        return [each for each in found.values() if each is not _OMIT]
    if not (isinstance(value, str) and value and "extra_body" in path):
        return value
    is_secret = _NAME.search(path[-1]) or _VALUE.fullmatch(value) or _VARIABLE.fullmatch(value)
    return change(path, value) if is_secret else value


def omitted(settings: Any) -> Any:
    """For a fingerprint. A key cannot change a result."""
    return _changed(settings, lambda *_: _OMIT)


def as_variables(settings: Any) -> Any:
    """For a saved config: each key becomes `${NAME}`, to be read from the environment."""

    def variable(path: Path, value: str) -> str:
        name = "_".join(("autorule", *(part for part in path if part != "extra_body")))
        return (
            value
            if _VARIABLE.fullmatch(value)
            else f"${{{re.sub('[^A-Z0-9]', '_', name.upper())}}}"
        )

    return _changed(settings, variable)


def resolved(body: dict[str, Any], role: str) -> tuple[dict[str, Any], list[str]]:
    """An `extra_body` as it is sent, and the keys in it."""
    found = []

    def look_up(path: Path, value: str) -> str:
        if (name := _VARIABLE.fullmatch(value)) and not (value := os.environ.get(name[1], "")):
            raise UsageError(
                f"{role}.{'.'.join(path)} is read from the environment, since a key is never "
                f"saved. Export it as {name[1]}."
            )
        found.append(value)
        return value

    return _changed(body, look_up, ("extra_body",)), found


def hidden(text: str, keys: Iterable[str]) -> str:
    """A server may echo a key with JSON's or a URL's escapes."""
    for key in filter(None, keys):
        spellings = (rf"(?:\\*{re.escape(c)}|(?i:\\+u{ord(c):04x}|%{ord(c):02x}))" for c in key)
        text = re.sub("".join(spellings), "[key]", text)
    return text
