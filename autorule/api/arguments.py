"""What the functions all take: settings, rules and rows in any form, and caps on spending."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autorule.core.config import Config
from autorule.core.tables import Row
from autorule.data import Splits, load_splits
from autorule.llm import budget, dry_run
from autorule.llm.dry_run import CallEstimate
from autorule.pipeline.settings import SHORTHANDS, load_config
from autorule.rules import Rule, RuleSet, shared_rules

Rows = Any  # A path, a list of dicts, a `datasets.Dataset` or a DataFrame.
Pairs = Any  # Those, a Hub id or a `DatasetDict`.
Rules = RuleSet | str | Path | Sequence[str | Rule]
ConfigFile = Config | str | Path | None
Overrides = Mapping[str, Any] | None
Write = Callable[[Row], object] | None


def estimate_calls(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> CallEstimate:
    """A dry run: the calls that `function(*args, **kwargs)` has yet to make. It makes none."""
    with dry_run.counting() as estimate:
        function(*args, **kwargs)
    return estimate


@contextmanager
def capped(max_calls: int | None, max_cost: float | None) -> Iterator[None]:
    """With no cap of its own, a function keeps to its caller's."""
    is_own = max_calls is not None or max_cost is not None
    with budget.keeping_to(budget.shared_out(max_calls, max_cost) if is_own else budget.current()):
        yield


def settings(
    config: ConfigFile, overrides: Overrides, pairs: Pairs = None, *,
    stage: str = "grpo", default: str | None = None, for_gpu: bool = False, **named: Any,
) -> Config:  # fmt: skip
    """Keywords are shorthand for settings, as flags are. Pairs in memory replace the config's."""
    values = {**(overrides or {}), **{SHORTHANDS[key]: v for key, v in named.items() if v}}
    if pairs is not None and not isinstance(pairs, Splits):
        values["data.source"] = path_of(pairs)
    if isinstance(config, Config):
        return config.with_values(values)
    return load_config(config, values, stage=stage, default=default, for_gpu=for_gpu)


def path_of(source: Any) -> str | None:
    return str(source) if isinstance(source, str | Path) else None


def in_memory(rows: Rows) -> Any:
    """None for a path."""
    if hasattr(rows, "iloc"):
        return rows.to_dict("records")
    return None if path_of(rows) else rows


def source_of(rows: Rows) -> Any:
    return Path(rows).expanduser() if path_of(rows) else in_memory(rows)


def all_splits(pairs: Pairs, config: Config) -> Splits:
    """For a command that trains nothing, and so needs no training split."""
    return load_splits(config.data, config.seed, for_training=False, rows=in_memory(pairs))


def rule_set(rules: Rules | None, config: Config, has_more: bool = False) -> RuleSet:
    """With none given, the config's."""
    if rules is None:
        return shared_rules(config, has_more)
    if isinstance(rules, RuleSet):
        return rules
    if isinstance(rules, str | Path):
        return RuleSet.load(rules)
    return RuleSet.parse({"name": "rules", "rules": list(rules)}, "rules")
