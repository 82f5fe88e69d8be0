"""Find the pairs that a rule file has never been shown."""

from dataclasses import dataclass

from autorule.core.config import Config
from autorule.core.errors import UsageError
from autorule.data import PreferencePair, Split, Splits
from autorule.data.pairs import position
from autorule.rules import RuleSet


@dataclass(frozen=True)
class Holdout:
    pairs: list[PreferencePair]
    split: str
    is_transfer: bool  # The rules are known to come from other data.
    left_out: int


def for_audit(rules: RuleSet, splits: Splits, config: Config, has_reward_model: bool) -> Holdout:
    origins = [each for each in (rules.provenance, rules.selection) if each and each.dataset]
    is_transfer = (
        bool(origins)
        and not any(splits.is_from(each.dataset, each.dataset_revision) for each in origins)
        and not _source_prompts(rules, splits)
    )
    split = config.audit.split
    if split == "auto":  # A reward model may have been trained on the other splits.
        split = "all" if is_transfer and not has_reward_model else "test"
    offered = [splits.test]
    for more in (splits.select, splits.train) if split == "all" else ():
        offered.append(more.first(max(0, config.data.max_test - sum(map(len, offered)))))
    pairs = [pair for part in offered for pair in unseen(rules, splits, part, selected_too=True)]
    if not pairs:
        raise UsageError(
            f"{splits} None of its {split} pairs is new to these rules, so there is nothing to "
            "audit on. Give --dataset more pairs, or raise data.test_share."
        )
    return Holdout(pairs, split, is_transfer, sum(map(len, offered)) - len(pairs))


def unseen(
    rules: RuleSet, splits: Splits, split: Split, *, selected_too: bool
) -> list[PreferencePair]:
    """With another seed or share, a split can hold pairs that the rules were made from."""
    sources, selection = _source_prompts(rules, splits), rules.selection
    pairs = list(split.where(lambda entry: entry.position not in sources).pairs)
    same_data = selection and (
        sources or splits.is_from(selection.dataset, selection.dataset_revision)
    )
    if selected_too and selection and same_data:
        start, end = selection.positions
        return [pair for pair in pairs if not start <= position(pair.prompt, selection.seed) <= end]
    return pairs


def _source_prompts(rules: RuleSet, splits: Splits) -> set[float]:
    cited = {pair for rule in rules.rules for pair in rule.pairs}
    return {e.position for part in splits.parts.values() for e in part.entries if e.id in cited}
