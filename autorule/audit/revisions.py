"""Audit edited rules in the same run: keep the earlier audit, version the edit, and compare."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autorule.core import stats
from autorule.core.errors import UsageError
from autorule.core.files import read_jsonl, read_versioned, safe_name
from autorule.core.logs import logger
from autorule.core.run import FORMAT, Run
from autorule.reward.evidence import compare_outcomes
from autorule.rules import RuleSet, ruleset
from autorule.rules.ruleset import changes_between

Row = dict[str, Any]

_FILES = ("stage.json", "metrics.json", "verdicts.jsonl", "rules.yaml")  # The marker moves first.


def earlier_audits(run: Run) -> list[Path]:
    """The oldest first."""
    whole = (file.parent for file in run.earlier_audits.glob(f"*/{_FILES[-1]}"))
    return sorted((each for each in whole if each.name.isdigit()), key=lambda each: int(each.name))


def set_aside(run: Run, rules: RuleSet) -> None:
    """Move a finished audit of other rules out of the way."""
    folder = run.stage("audit")
    if folder.finished and folder.record()["inputs"]["rules"] != rules.hash:
        number = max((int(each.name) for each in earlier_audits(run)), default=0) + 1
        (target := run.earlier_audits / str(number)).mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (folder.path / name).replace(target / name)


def versioned(run: Run, rules: RuleSet) -> RuleSet:
    """An edit of the rules that were last audited is saved as their child, with them beside it."""
    if not (earlier := earlier_audits(run)):
        return rules
    parent = RuleSet.load(earlier[-1] / "rules.yaml")
    for file in ruleset.versions(run.rule_versions / safe_name(rules.name)).values():
        if (known := RuleSet.load(file)).hash == rules.hash:
            return known
    is_related = rules.hash in (parent.hash, parent.parent) or rules.parent == parent.hash
    if rules.name != parent.name or rules.version > parent.version or is_related:
        return rules
    if not any(RuleSet.load(f).hash == parent.hash for f in run.rule_versions.glob("*/v*.yaml")):
        ruleset.publish(parent, run.rule_versions)
    child = rules.model_copy(update={"version": parent.version + 1, "parent": parent.hash})
    file = ruleset.publish(child, run.rule_versions)
    logger.info(f"The edited rules are saved as {file}, a child of version {parent.version}.")
    reworded = {each.id for each in changes_between(parent, child) if each.kind == "reworded"}
    if fitted := [rule.id for rule in rules.rules if rule.id in reworded and rule.threshold]:
        logger.warning(
            f"the threshold of {', '.join(fitted)} was fitted to its old wording. "
            "Remove it, or fit it again with `autorule select`."
        )
    return RuleSet.load(file)


class RuleChange(NamedTuple):
    what: str
    rule: str
    before: Row | None  # Its agreement.
    after: Row | None


@dataclass(frozen=True)
class Comparison:
    """On the pairs that both audits scored."""

    earlier: Path
    before: stats.Estimate
    after: stats.Estimate
    change: stats.Estimate
    better: int  # Counts of pairs.
    worse: int
    rules: list[RuleChange]
    judges: tuple[str | None, str | None]


def find_audit(path: Path) -> Path:
    """A run, or the folder of one of its audits."""
    for folder in (Run(path).stage("audit").path, path):
        if all((folder / name).is_file() for name in _FILES):
            return folder
    raise UsageError(f"{path} holds no finished audit. Give --against the --out of an earlier one.")


def compare(earlier: Path, later: Path) -> Comparison:
    old, new = ({r["pair"]: r for r in read_jsonl(f / "verdicts.jsonl")} for f in (earlier, later))
    shared = [id_ for id_ in new if id_ in old]
    before, after = (_wins([rows[id_] for id_ in shared]) for rows in (old, new))
    if np.isnan(before + after).all():
        raise UsageError(
            f"{earlier} and {later} scored no pair in common, so they cannot be compared. "
            "Audit both on the same data, with the same seed."
        )
    prompts = stats.prompt_numbers([new[id_].get("group") or new[id_]["prompt"] for id_ in shared])
    found: Any = compare_outcomes(
        {"before": before, "after": after}, prompts, change=("after", "before")
    )
    first, second = (read_versioned(f / "metrics.json", FORMAT) for f in (earlier, later))
    return Comparison(
        earlier,
        **found,
        better=int((after > before).sum()),
        worse=int((after < before).sum()),
        rules=_rule_changes(earlier, later, first["rules"], second["rules"]),
        judges=(first["judge"]["name"], second["judge"]["name"]),
    )


def _wins(rows: list[Row]) -> np.ndarray:
    chosen, rejected = (
        np.array([r[side]["score"] for r in rows], float) for side in ("chosen", "rejected")
    )
    return stats.wins(chosen - rejected)


def _rule_changes(
    earlier: Path, later: Path, first: list[Row], second: list[Row]
) -> list[RuleChange]:
    """Those that were edited, then those whose agreement moved for another reason."""
    old, new = ({rule["id"]: rule["agreement"] for rule in each} for each in (first, second))
    rule_sets = [RuleSet.load(folder / "rules.yaml") for folder in (earlier, later)]
    changes = changes_between(*rule_sets)
    rows = [RuleChange(c.kind, c.text, old.get(c.id), new.get(c.id)) for c in changes]
    edited = {each.id for each in changes}
    return rows + [
        RuleChange("judged otherwise", rule.label, old[rule.id], new[rule.id])
        for rule in rule_sets[1].rules
        if rule.id not in edited and old[rule.id] != new[rule.id]
    ]
