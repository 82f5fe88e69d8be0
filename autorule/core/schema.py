"""Settings as users write them: YAML, layers of overrides, and errors in plain words.

The loader avoids YAML's traps: duplicate keys, 1e-6 as a string, and aliases that multiply.
"""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from autorule.core.errors import UsageError
from autorule.core.files import read_text

MAX_DEPTH = 50
MAX_ALIASED_VALUES = 10_000

CPU_JUDGE = "facebook/bart-large-mnli"
QUICK_JUDGE = "cross-encoder/nli-deberta-v3-xsmall"
CPU_EVALUATOR = "cross-encoder/ms-marco-MiniLM-L6-v2"
MODEL_ROLES = ("teacher", "judge", "second_judge", "policy", "reward_model", "evaluator")
_CLASSIFIER = re.compile("For(Sequence|Token)Classification")


def suggestion(key: str, known: list[str]) -> str:
    if nearest := difflib.get_close_matches(key, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"The keys here are: {', '.join(known)}." if len(known) < 20 else "Remove it."


class Schema(BaseModel):
    """Frozen, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                hint = suggestion(str(key), list(cls.model_fields))
                raise ValueError(f"unknown key {key!r}. {hint}")
        return values

    def changed(self, *ignored: str) -> dict[str, Any]:
        """Values that differ from their defaults. A hash of these survives new keys."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude=set(ignored))

    @classmethod
    def parse(cls, values: Any, where: str) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [_describe(problem) for problem in error.errors()[:5]]
            raise UsageError(f"{where}: " + "\n  ".join(problems)) from None


def _describe(problem: Any) -> str:
    place = ".".join(map(str, problem["loc"]))
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        message = "this key is required."
    elif problem["type"] == "model_type":
        message = f"expected a mapping of keys to values, not {problem['input']!r:.60}."
    else:
        message = f"{problem['msg']}, not {problem['input']!r:.60}."
    return f"{place}: {message}" if place else message


class _StrictLoader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = self._aliased = 0
        self._sizes: dict[str, int] = {}  # The values under each finished anchor.

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self._values
        is_alias = isinstance(event, yaml.AliasEvent)
        if is_alias and event.anchor in self.anchors:
            # An anchor that is not finished yet would hold itself, without end.
            size = self._sizes.get(event.anchor, MAX_ALIASED_VALUES + 1)
            self._values, self._aliased = self._values + size, self._aliased + size
        if self._aliased > MAX_ALIASED_VALUES:
            raise _problem(f"its aliases stand for over {MAX_ALIASED_VALUES:,} values", event)
        if self._depth == MAX_DEPTH:
            raise _problem(f"it is nested over {MAX_DEPTH} deep", event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._values += 1
            self._sizes[event.anchor] = self._values - before
            _refuse_duplicate_keys(node)
        return node


def _refuse_duplicate_keys(node: Any) -> None:
    seen = set()
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise _problem(f"the key {key.value!r} appears twice", key)
            seen.add(key.value)


def _problem(text: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=place.start_mark)


_StrictLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d\.?[eE][-+]?\d+$"), list("-+.0123456789")
)


class _Dumper(yaml.SafeDumper):
    """Quotes every string that the loader would read as something else, such as a hash 12e34."""

    yaml_implicit_resolvers = _StrictLoader.yaml_implicit_resolvers

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # Unicode's line breaks survive only inside double quotes.
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')

    def represent_sequence(self, tag: str, sequence: Any, flow_style: Any = None) -> Any:
        inline = all(isinstance(item, str | float) for item in sequence)
        return super().represent_sequence(tag, sequence, flow_style=inline)


def parse_yaml(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # Tags raise these.
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", error)
        raise UsageError(f"{where}{line} is not valid YAML: {problem}. Fix it there.") from None


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Turn `a.b=value` strings into overrides, reading each value as YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise UsageError(f"--set takes key=value, as in reward.alpha=5, not {assignment!r}.")
        overrides[key.strip()] = parse_yaml(value, f"--set {key}")
    return overrides


def nested(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return merged({}, *(_nest(key, value) for key, value in overrides.items()))


def overlay(base: dict[str, Any], layer: dict[str, Any]) -> dict[str, Any]:
    """`layer` over `base`, less what `base` said about a model or server that is replaced."""
    base = dict(base)
    for role in MODEL_ROLES:
        if isinstance(old := base.get(role), dict) and isinstance(new := layer.get(role), dict):
            stale = _outdated(role, old, new)
            base[role] = {key: value for key, value in old.items() if key not in stale}
    return merged(base, layer)


def _outdated(role: str, old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    changed = {key for key in ("model", "url") if key in new and new[key] != old.get(key)}
    if role in ("judge", "second_judge", "evaluator"):  # No chat server has a classifier.
        if new.get("url") and _is_known_classifier(old.get("model")):
            changed.add("model")
        elif old.get("url") and _is_known_classifier(new.get("model")):
            changed.add("url")
    belongings = {"model": ("model", "revision", "price"), "url": ("url", "replicas")}
    return {key for part in changed if old.get(part) for key in belongings[part]}


def _is_known_classifier(name: Any) -> bool:
    """By what is on this machine, since a served model's name means nothing to the Hub."""
    if not isinstance(name, str) or name in (CPU_JUDGE, QUICK_JUDGE, CPU_EVALUATOR):
        return isinstance(name, str)

    from huggingface_hub import try_to_load_from_cache

    file: Any = Path(name).expanduser() / "config.json"
    if not file.is_file():
        with suppress(ValueError):  # It is no Hub id either.
            file = try_to_load_from_cache(name, "config.json")
    return os.path.isfile(str(file)) and bool(_CLASSIFIER.search(read_text(Path(file))))


def _nest(dotted_key: str, value: Any) -> dict[str, Any]:
    key, dot, rest = dotted_key.partition(".")
    if dot:
        return {key: _nest(rest, value)}
    return {key: str(value) if isinstance(value, Path) else value}


def merged(base: dict[str, Any], *layers: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for layer in layers:
        for key, value in layer.items():
            both_nest = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both_nest else value
    return result
