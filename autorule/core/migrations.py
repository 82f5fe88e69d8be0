"""Turn what an earlier release stored into today's form, as it is read. No file is rewritten.

No other module knows that older forms exist. `CHANGELOG.md` has the upgrade steps.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from os.path import isabs
from pathlib import Path
from typing import Any

from autorule.core import secrets, stats
from autorule.core.errors import UsageError
from autorule.core.files import check_format

Values = dict[str, Any]

CONFIG_FORMAT = 2

# Format 1's keys, each with the value at which it did nothing.
_RETIRED = {
    "reward.excess_length": 0,
    "reward.charge_padding": False,
    "reward.length_in": "tokens",
    "reward.fluency": 0,
    "reward.risk_seeking": 0,
    "reward.favour_unmet": False,
    "grpo.distinct": False,
    "grpo.shortened": 0,
    "grpo.stop_at_score": None,
}
_NEW_YARDSTICK = "reward.relative_length now compares a reply with the chosen ones, not its group"
_STOPS = {"stop_at_score": "nearly all of a rollout's replies met the rules"}


def config_file(values: Values, where: str) -> Values:
    """Without its `format`. A file that has none may be of either."""
    if str(found := values.get("format", CONFIG_FORMAT)).strip() != "1":
        check_format(found, CONFIG_FORMAT, where)
    return {key: value for key, value in values.items() if key != "format"}


def settings(values: Values) -> Values:
    """Retired keys leave their sections. Those that were on are listed under `retired`."""
    values, listed = dict(values), values.get("retired")
    retired = dict(listed) if isinstance(listed, dict) else {}
    for name, off in _RETIRED.items():
        section, key = name.split(".")
        if isinstance(own := values.get(section), dict) and key in own:
            values[section] = {other: own[other] for other in own if other != key}
            retired[name] = own[key]
        if retired.get(name) in (off, None):
            retired.pop(name, None)
    return {**values, "retired": retired}


def run_config(values: Values) -> Values:
    """A run writes every key. One with no `grouping` was split by its exact prompts."""
    data = values.get("data")
    return {**values, "data": {"grouping": "prompt", **data}} if isinstance(data, dict) else values


def stage_record(record: Values) -> Values:
    """Retired keys leave the fingerprint, so that a finished stage stays finished."""
    own = settings(secrets.omitted(record.get("settings", {})))
    return checkpoint({**record, "retired": own.pop("retired"), "settings": own})


def checkpoint(record: Values) -> Values:
    counts = record.get("counts", {})
    return {**record, "counts": {key.replace("patched", "imputed"): counts[key] for key in counts}}


def grpo_ending(record: Values | None, logged_steps: int) -> Values:
    """At first it was not recorded. `because` explains a stop by a key that is now retired."""
    record = record or {"steps": logged_steps, "kept_step": logged_steps, "stopped_by": None}
    return {"because": _STOPS.get(record["stopped_by"]), **record}


def audit_metrics(metrics: Values) -> Values:
    """At first every rule was a reward, and had no condition."""
    rules = [{"kind": "reward", "label": rule["text"], **rule} for rule in metrics["rules"]]
    return {**metrics, "rules": rules}


def temporary_cache(folder: Path) -> Path:
    """Where verdicts were kept, before the user's cache folder."""
    return folder / "verdicts-v1.sqlite"


def owns_verdicts_by_name(url: str, model: str, own_checks: int, all_checks: int) -> bool:
    """Served verdicts were once kept under the model's name alone. Are they this server's?

    Start-up checks were kept under the URL too, so they show who has used the cache. A name at a
    hosted provider means one model. A path may have lost the folder that told it from another.
    """
    is_hosted = url.startswith("https://")
    return own_checks > 0 and (is_hosted or own_checks == all_checks) and not isabs(model)


def eval_metrics(metrics: Values, replies: Sequence[Values]) -> Values:
    """With `reward.probabilities`, pass rates were once stored as mean probabilities."""
    policies = {}
    for name, figures in metrics["policies"].items():
        policies[name] = dict(figures)
        if "pass_rates" in figures and "mean_pass_rate" not in figures:
            rows = [row["verdicts"] for row in replies if row["policy"] == name]
            policies[name]["pass_rates"] = [
                {**rule, "rate": _share([each.get(rule["id"]) for each in rows])}
                for rule in figures["pass_rates"]
            ]
    return {**metrics, "policies": policies}


def _share(verdicts: list[int | None]) -> Values | None:
    known = [each for each in verdicts if each is not None]
    return asdict(stats.share(known)) if known else None


def prompt_set(name: str, begun_with: Collection[str], papers_hash: str) -> str:
    """The paper's prompts once had the name `reasoning`. A stage begun with them keeps them."""
    return "paper" if name == "reasoning" and papers_hash in begun_with else name


def grpo_changes(retired: Mapping[str, Any], begun: Values, knows_length: bool) -> list[str]:
    """How GRPO would differ from what a config asks for, or a checkpoint was `begun` with."""
    keys = {**begun.get("retired", {}), **retired}
    changes = [f"{key} is retired, and was {value}" for key, value in keys.items()]
    if begun.get("settings", {}).get("reward", {}).get("relative_length") and not knows_length:
        changes.append(_NEW_YARDSTICK)
    return changes


def refusal(changes: Collection[str], fix: str) -> UsageError:
    lines = "".join(f"\n  {each}" for each in changes)
    return UsageError(
        f"GRPO would not train as these settings ask:{lines}\n"
        f'{fix} "Upgrade to config format 2" in CHANGELOG.md says what takes their place.'
    )
