"""YAML without its traps: duplicate keys, 1e-6 as a string, and aliases that multiply."""

import re
from typing import Any

import yaml

from autorule.core.errors import UsageError

MAX_DEPTH = 50
MAX_ALIASED_VALUES = 10_000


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
