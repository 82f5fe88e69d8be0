"""Render the Jinja templates in `prompts/` into chat messages."""

import re
from collections.abc import Iterable
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from autorule.core import resources
from autorule.core.chat import Message
from autorule.core.errors import UsageError
from autorule.core.files import digest
from autorule.core.text import read_text

# The tags that the templates put around users' and models' text, and the one that ends thinking.
_TAG = re.compile(
    r"<(?=\s*/?\s*(conversation|system|user|assistant|tool|reply|rule|rules|analysis|side|think)\b)",
    re.IGNORECASE,
)


def quoted(text: str) -> str:
    """Keep text from closing the tag that it stands in, or opening another."""
    return _TAG.sub("&lt;", text)


def transcript(messages: Iterable[Message]) -> str:
    return "\n".join(f"<{m['role']}>{quoted(m['content'])}</{m['role']}>" for m in messages)


_ENVIRONMENT = SandboxedEnvironment(
    undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_ENVIRONMENT.filters.update(quoted=quoted, transcript=transcript)


class Prompt:
    """One template. Each `{% call message("user") %}` block in it is one chat message.

    Messages are collected by those calls, not split out of the rendered text, so nothing in a
    variable can start a new one.
    """

    def __init__(self, name: str) -> None:
        self._path = resources.resolve(f"prompts/{name}.jinja", "prompts")
        source = read_text(self._path)
        self.hash = digest(source)
        self.is_bundled = source == read_text(resources.bundled("prompts") / f"{name}.jinja")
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
