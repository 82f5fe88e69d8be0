"""Find the configs, rules, samples and prompts that ship with AutoRule, and render the prompts."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from autorule.core.conversation import Message
from autorule.core.errors import UsageError
from autorule.core.files import digest, read_text

_PACKAGE = Path(__file__).parents[1]

# The tags that the templates put around users' and models' text, and the one that ends thinking.
_TAG = re.compile(
    r"<(?=\s*/?\s*(conversation|system|user|assistant|tool|reply|rule|rules|analysis|side|think)\b)",
    re.IGNORECASE,
)


def bundled(folder: str) -> Path:
    """A shipped folder: inside the wheel, or in the checkout of an editable install."""
    packaged = _PACKAGE / "_bundled" / folder
    return packaged if packaged.is_dir() else _PACKAGE.parent / folder


def resolve(name: str | Path, folder: str) -> Path:
    """The user's path, then the copy under `./folder` that `init` makes, then the bundled one."""
    path = Path(name).expanduser()
    places = [path, Path(folder) / path, bundled(folder) / path]
    if path.parts[:1] == (folder,):
        places.append(bundled(folder).parent / path)
    for place in places:
        if place.is_file():
            return place
    shipped = ", ".join(sorted(file.name for file in bundled(folder).glob("*.*")))
    hint = f", or use a bundled one: {shipped}" if shipped else ""
    raise UsageError(f"No file named {name}. Check the path{hint}.")


def copy_editable(target: Path) -> tuple[list[Path], list[Path]]:
    """Copy the configs and prompts. Returns the files written, and those already there."""
    written: list[Path] = []
    kept: list[Path] = []
    for folder in ("pipelines", "prompts"):
        for source in sorted(bundled(folder).rglob("*.*")):
            copy = target / folder / source.relative_to(bundled(folder))
            if copy.exists():
                kept.append(copy)
                continue
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
            written.append(copy)
    return written, kept


def quoted(text: str) -> str:
    """Keep text from closing the tag that it stands in, or opening another."""
    return _TAG.sub("&lt;", text)


def transcript(messages: Iterable[Message]) -> str:
    return "\n".join(f"<{m['role']}>{quoted(m['content'])}</{m['role']}>" for m in messages)


_ENVIRONMENT = SandboxedEnvironment(
    undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_ENVIRONMENT.filters.update(quoted=quoted, transcript=transcript)


class Template:
    """One template. Each `{% call message("user") %}` block in it is one chat message.

    Messages are collected by those calls, not split out of the rendered text, so nothing in a
    variable can start a new one.
    """

    def __init__(self, name: str) -> None:
        self._path = resolve(f"prompts/{name}.jinja", "prompts")
        source = read_text(self._path)
        self.hash = digest(source)
        self.is_bundled = source == read_text(bundled("prompts") / f"{name}.jinja")
        try:
            self._template = _ENVIRONMENT.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"{self._path}, line {error.lineno}: {error}. Fix it there.") from None

    def text(self, **variables: Any) -> str:
        try:
            return self._template.render(**variables).strip()
        except jinja2.TemplateError as error:
            names = ", ".join(variables)
            raise UsageError(f"{self._path}: {error}. This template can use: {names}.") from None

    def messages(self, **variables: Any) -> list[Message]:
        messages: list[Message] = []

        def message(role: str, caller: Any) -> str:
            messages.append({"role": role, "content": str(caller()).strip()})
            return ""

        outside_blocks = self.text(message=message, **variables)
        return messages or [{"role": "user", "content": outside_blocks}]
