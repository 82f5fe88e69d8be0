"""Rule files: read, write, find, version and compare them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock
from pydantic import (
    Field,
    PositiveInt,
    model_validator,
)

from autorule.core import resources
from autorule.core.config import Config
from autorule.core.errors import UsageError
from autorule.core.files import check_format, digest, safe_name, write_atomic
from autorule.core.schema import Schema, dump_yaml
from autorule.core.tables import Row, Tabular, html_table
from autorule.rules.reading import read_values
from autorule.rules.rule import (
    LIST_MARKER,
    MAX_RULES,
    PROVENANCE,
    Rule,
    Text,
)

FORMAT = 1
LOCAL_RULES = Path("rules")


class Provenance(Schema):
    dataset: str | None = None
    dataset_revision: str | None = None
    teacher: str | None = None
    source: Literal["chain", "explanation", "mixed"] | None = None
    pairs: int | None = None
    answers: int | None = None  # Pairs that the teacher gave a readable answer on,
    chains: int | None = None  # those answers that held a reasoning chain,
    disputed: int | None = None  # and those that called the label mistaken.
    contradictions: tuple[tuple[str, str], ...] = ()  # Rule ids.
    prompts: dict[str, str] = Field(default_factory=dict)
    seed: int | None = None
    note: str | None = None
    incomplete: int | None = None  # Answers that an outage cost the stages which made these rules.


class DroppedRule(Schema):
    id: str
    text: str
    reason: str
    detail: str


class SelectionRecord(Schema):
    """How `autorule select` made a version from its parent."""

    judge: str | None = None
    judge_settings: str | None = None
    dataset: str
    dataset_revision: str
    pairs: int
    seed: int
    # The stretch of the seeded prompt hash that was fitted on, which an audit must avoid.
    positions: tuple[float, float]
    own_test: bool = False  # The data had a test split of its own, which that stretch leaves out.
    by_group: bool = False  # The stretch is of groups' positions, and not of single prompts'.
    strict: bool
    length_weight: float | None = None  # Fitted beside the rules' weights, and no part of a score.
    suggested_alpha: float | None = None
    dropped: tuple[DroppedRule, ...] = ()


class RuleSet(Schema, Tabular):
    """A frozen list of rules, with where they came from."""

    format: Literal[1] = 1
    name: Text
    version: PositiveInt = 1
    parent: str | None = None
    provenance: Provenance = Provenance()
    selection: SelectionRecord | None = None
    rules: tuple[Rule, ...]

    @model_validator(mode="after")
    def _has_distinct_rules(self) -> Self:
        if not self.rules:
            raise ValueError("it holds no rules. Add at least one.")
        (commonest, count), *_ = Counter(rule.id for rule in self.rules).most_common(1)
        if count > 1:
            raise ValueError(f"the rule {commonest!r} appears {count} times. Keep one.")
        return self

    @property
    def hash(self) -> str:
        """Covers all that can change a score or a selection, and nothing else."""
        return digest([rule.changed(*PROVENANCE) for rule in self.rules])

    @property
    def needs_judge(self) -> bool:
        return any(rule.needs_judge for rule in self.rules)

    @property
    def contradictions(self) -> list[tuple[Rule, Rule]]:
        """Those that the teacher flagged, where both rules are still here."""
        own = {rule.id: rule for rule in self.rules}
        flagged = self.provenance.contradictions
        return [(own[first], own[second]) for first, second in flagged if {first, second} <= {*own}]

    def keeping(self, own: "RuleSet") -> Self:
        """With `own` rules pinned, in place of any that have their id or wording."""
        pinned = [rule.model_copy(update={"pinned": rule.kind != "veto"}) for rule in own.rules]
        return self.model_copy(update={"rules": (*pinned, *distinct(self.rules, pinned))})

    @classmethod
    def load(cls, source: str | Path) -> "RuleSet":
        """Read a rule file of any kind, or the latest version of a name."""
        values = read_values(path := find(source))
        if isinstance(values, list):
            values = {"rules": values}
        if not isinstance(values, dict):
            raise UsageError(f"{path} must hold a list of rules, or a mapping with a `rules` key.")
        check_format(values.pop("format", FORMAT), FORMAT, path)
        if isinstance(listed := values.get("rules"), list):
            if len(listed) > MAX_RULES:
                raise UsageError(f"{path} holds over {MAX_RULES:,} rules, the limit. Prune it.")
            values["rules"] = [LIST_MARKER.sub("", r) if isinstance(r, str) else r for r in listed]
        return cls.parse({"name": path.stem, **values}, str(path))

    def records(self) -> list[Row]:
        return [rule.model_dump(mode="json") for rule in self.rules]

    def _repr_html_(self) -> str:
        rows = [[r.label, len(r.pairs) or None, r.weight, r.threshold, r.id] for r in self.rules]
        header = ["Rule", "Pairs", "Weight", "Threshold", "Id"]
        return html_table(f"{self.name}, version {self.version}, hash {self.hash}", header, rows)

    def save(self, path: str | Path) -> None:
        header = self.model_dump(include={"format", "name", "version", "parent"})
        rest = self.changed()
        # The weight is the one default that readers come to change, so it is always shown.
        rest["rules"] = [
            {"id": rule.id, "text": rule.text, "weight": rule.weight} | stored
            for rule, stored in zip(self.rules, rest["rules"], strict=True)
        ]
        write_atomic(Path(path), dump_yaml(header | rest))


def distinct(rules: Sequence[Rule], known: Sequence[Rule]) -> list[Rule]:
    seen = {key for rule in known for key in (rule.id, rule.text.casefold())}
    return [rule for rule in rules if not seen & {rule.id, rule.text.casefold()}]


def versions(folder: Path) -> dict[int, Path]:
    """The `vN.yaml` files of one rule set, oldest first."""
    named = ((re.fullmatch(r"v(\d+)\.yaml", path.name), path) for path in folder.glob("v*.yaml"))
    return dict(sorted((int(match[1]), path) for match, path in named if match))


def latest(folder: Path) -> Path | None:
    return next(reversed(versions(folder).values()), None)


def find(source: str | Path) -> Path:
    """A file, or the highest version in a folder, under `./rules` or among the bundled sets."""
    path = Path(source).expanduser()
    if not path.is_file():
        for folder in (path, LOCAL_RULES / path, resources.bundled("rules") / path):
            if found := latest(folder):
                return found
    try:
        return resources.resolve(path, "rules")
    except UsageError:
        raise UsageError(
            f"No rule file or rule set named {source}. "
            "Check the path, or see `autorule rules list`."
        ) from None


def known_files() -> list[Path]:
    """Every version under `./rules`, then the bundled ones."""
    roots = {root.resolve(): root for root in (resources.bundled("rules"), LOCAL_RULES)}
    folders = [folder for root in reversed(roots.values()) for folder in sorted(root.glob("*/"))]
    return [path for folder in folders for path in versions(folder).values()]


def publish(rule_set: RuleSet, root: Path = LOCAL_RULES) -> Path:
    """Write the next version under `root/NAME`, unless the latest holds the same rules."""
    folder = root / safe_name(rule_set.name)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        previous = latest(folder)
        known = RuleSet.load(previous) if previous else None
        previous_hash = known.hash if known else None
        is_mended = known and known.provenance.incomplete and not rule_set.provenance.incomplete
        if previous and previous_hash == rule_set.hash and not is_mended:
            return previous
        version = max(max(versions(folder), default=0) + 1, rule_set.version)
        parent = rule_set.parent or previous_hash
        path = folder / f"v{version}.yaml"
        rule_set.model_copy(update={"version": version, "parent": parent}).save(path)
        return path


def named_rules(config: Config) -> RuleSet:
    if config.rules is None:
        raise UsageError("No rule file is named. Pass --rules; `autorule rules list` shows some.")
    return RuleSet.load(config.rules)


def shared_rules(config: Config, has_more: bool) -> RuleSet:
    """No rule file is needed where there is more to go by: rows' own rules, or a reward model."""
    if has_more and not config.rules:
        return RuleSet.model_construct(name="none", rules=())
    return named_rules(config)


@dataclass(frozen=True)
class Change:
    kind: str
    id: str
    text: str
    detail: str = ""


def changes_between(old: RuleSet, new: RuleSet) -> list[Change]:
    """Rules are matched by id, and then by text."""
    unmatched = {rule.id: rule for rule in old.rules}
    matches = {rule.id: unmatched.pop(rule.id) for rule in new.rules if rule.id in unmatched}
    changes = []
    for rule in new.rules:
        same_text = next((each for each in unmatched.values() if each.text == rule.text), None)
        if before := matches.get(rule.id) or (same_text and unmatched.pop(same_text.id)):
            changes += _edits(before, rule)
        else:
            changes.append(Change("added", rule.id, rule.label))
    recorded = new.selection.dropped if new.selection else ()
    reasons = {each.id: f"{each.reason}: {each.detail}" for each in recorded}
    gone = unmatched.values()
    return changes + [Change("dropped", r.id, r.label, reasons.get(r.id, "")) for r in gone]


def _edits(before: Rule, after: Rule) -> list[Change]:
    fields = {
        "renamed": (before.id, after.id),
        "reworded": (before.text, after.text),
        "reweighted": (before.weight, after.weight),
        "new threshold": (before.passes_above, after.passes_above),
        "new scale": (before.scale, after.scale),
        "new check": (before.check, after.check),
        "new kind": (before.kind, after.kind),
        "new scope": (before.covers, after.covers) if before.scope != after.scope else (0, 0),
        "new condition": (before.when or "always", after.when or "always"),
        "pinned" if after.pinned else "unpinned": (before.pinned, after.pinned),
    }
    return [
        Change(kind, after.id, after.label, f"was: {a}" if kind == "reworded" else f"{a} -> {b}")
        for kind, (a, b) in fields.items()
        if a != b
    ]
