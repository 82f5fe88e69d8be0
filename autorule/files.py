"""Read and write small files: clear errors going in, nothing half-written going out."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from autorule.errors import UsageError


def digest(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _not_utf8(path: Path) -> UsageError:
    return UsageError(f"{path} is not UTF-8 text. Save it again as UTF-8.")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise _not_utf8(path) from None


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " if error.lineno > 1 else ""
        raise UsageError(
            f"{where} is not valid JSON ({error.msg}: {place}column {error.colno}). Fix it there."
        ) from None


def read_jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row, after a description of where it stands for use in errors."""
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    where = f"{path}, line {number}"
                    yield where, parse_json(line.strip(), where)
    except UnicodeDecodeError:
        raise _not_utf8(path) from None


class _StrictLoader(yaml.SafeLoader):
    """Refuses duplicate keys, where PyYAML would keep the last without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-6 as a string.
_StrictLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d\.?[eE][-+]?\d+$"), list("-+.0123456789")
)


class _Dumper(yaml.SafeDumper):
    """Quotes every string that the loader would read as something else, such as a hash 12e34."""

    yaml_implicit_resolvers = _StrictLoader.yaml_implicit_resolvers

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # Unicode's line breaks survive only inside double quotes.
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')

    def represent_sequence(self, tag: str, sequence: Any, flow_style: Any = None) -> Any:
        inline = all(isinstance(item, str) for item in sequence)
        return super().represent_sequence(tag, sequence, flow_style=inline)


def parse_yaml(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", error)
        raise UsageError(f"{where}{line} is not valid YAML: {problem}. Fix it there.") from None


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def write_atomic(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json.dumps(value, indent=2) + "\n")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    write_atomic(path, "".join(json.dumps(row) + "\n" for row in rows))


def append_jsonl(path: Path, row: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def recover_jsonl(path: Path) -> list[Any]:
    """The rows appended so far. A last line that a kill cut short is removed from the file."""
    if not path.exists():
        return []
    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    return [row for _, row in read_jsonl(path)]


def check_format(found: Any, supported: int, where: str | Path) -> None:
    if found != supported:
        raise UsageError(
            f"{where} has format {found!r}, and this AutoRule reads format {supported}. "
            "If a newer release wrote it, upgrade AutoRule."
        )
