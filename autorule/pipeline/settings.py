"""A command's settings: an existing run's own, then the file that is named, then the flags.

Each command saves what it used back into the run, so that the next one starts from there.
The split alone cannot change: held-out pairs would leak into training.
"""

import glob
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from autorule.core import migrations, resources, secrets
from autorule.core.config import FORM_TERMS, Config, RewardConfig, read_settings
from autorule.core.errors import UsageError
from autorule.core.files import read_versioned, write_atomic, write_json
from autorule.core.logs import is_main_process, logger
from autorule.core.run import FORMAT, STAGES, Run
from autorule.core.schema import MODEL_ROLES, dump_yaml, merged, nested, overlay
from autorule.data import Splits
from autorule.data.sources import is_named_source, own_data
from autorule.pipeline.stages import TABLE, TRAINING
from autorule.rules import RuleSet

Values = dict[str, Any]

# The settings that a flag or a keyword argument stands for.
SHORTHANDS = {
    "dataset": "data.source",
    "pairs": "extract.pairs",
    "teacher": "teacher.model",
    "teacher_url": "teacher.url",
    "judge": "judge.model",
    "judge_url": "judge.url",
    "policies": "eval.policies",
    "baseline": "eval.baseline",
    "prompts": "eval.source",
    "difficulty": "eval.difficulty",
    "evaluator": "evaluator.model",
    "evaluator_url": "evaluator.url",
    "api_key_env": "judge.api_key_env",
    "policy": "policy.model",
    "reward_model": "reward_model.model",
    "keep": "select.keep",
    "max_rules": "select.max_rules",
    "weights": "select.weights",
    "refine": "select.refine",
    "columns": "data.map",
    "skip_bad_rows": "data.skip_bad_rows",
    "base": "distill.base",
    "labels": "distill.labels",
    "rules": "rules",
    "out": "out",
}
_HELD_OUT = ("select", "test")
_SOURCES = ("data.source", "eval.source")
_TRAINING_DEFAULTS = "grpo.yaml"
_TRAINING_SECTIONS = ("policy", "reward_model", "evaluator", "sft", "rm", "reward", "grpo", "eval")
_PATH_KEYS = [
    ("rules",), ("data", "source"), ("data", "filter_tokenizer"), ("rm", "base"),
    ("extract", "embedder"), ("eval", "source"), ("eval", "difficulty"),
    ("judge", "tokenizer"), ("judge", "cache_dir"), ("judge", "fallback", "model"),
    ("distill", "base"), ("distill", "labels"), ("select", "keep"), ("sft", "chat_template"),
    *((role, "model") for role in MODEL_ROLES),
]  # fmt: skip


def load_config(
    file: str | Path | None,
    overrides: Mapping[str, Any],
    *,
    stage: str = "grpo",
    default: str | None = None,
    for_gpu: bool = False,
) -> Config:
    """`stage` is the first that the command runs, which decides the rules that a run lends it.

    A command that trains has a `default`: the file for a new run, if none is named. Its run is then
    named after the file, unless `out` is set.
    """
    overrides = {
        key: own_data(v) if key in _SOURCES and isinstance(v, str) else v
        for key, v in overrides.items()
    }
    if file and (source := Run(Path(file).parent)).config == Path(file) and source.exists:
        # A run's own config refers to that run, wherever it has moved.
        values = overlay(_stored(source, stage, overrides), nested(overrides))
        return Config.parse(values, str(file))

    if file and (pack := Run(Path(file).parent)).config == Path(file) and pack.pack_record.exists():
        return Config.parse(overlay(_unpacked(pack, overrides), nested(overrides)), str(file))

    continues = "out" in overrides and Run(overrides["out"]).exists
    file = file or (None if continues else default)
    named = read_settings(file, overrides, for_gpu)
    out = overrides.get("out") or named.get("out")
    if default and not out:
        out = Path("runs") / Path(str(file)).stem
    if out and (run := Run(str(out))).exists:
        own = _stored(run, stage, overrides)
        if default and not file and not Config.parse(own, str(run.config)).policy.model:
            own = _with_training_defaults(own, overrides, for_gpu)
        if file and run.has_work and _is_bundled(file):
            own, named = _beside_bundled(run, own, named, str(file))
        # A stage's settings fit together, so two configs for one stage are never mixed.
        named = overlay({key: own[key] for key in own.keys() - (named.keys() & STAGES)}, named)
    values = overlay(named, nested({**overrides, **({"out": out} if out else {})}))
    return Config.parse(values, str(file or "settings"))


def save_config(run: Run, config: Config, running: Collection[str], keeps_data: bool) -> None:
    """Paths become absolute. Finished stages that are not `running` keep their settings."""
    if not is_main_process():
        return
    values = config.model_dump(mode="json")
    before = _relocated(run) if run.exists else {}
    kept = [name for name in STAGES if name not in running and run.stage(name).finished]
    values |= {key: before[key] for key in [*kept, *["data"] * keeps_data] if key in before}
    if _is_made_by(run, values["rules"]):  # Only the rules that the user brought are a setting.
        values["rules"] = before.get("rules")
    values = _with_paths(values, lambda path: _absolute(path) if _exists(path) else path)
    values = {key: value for key, value in values.items() if value or key != "retired"}
    write_atomic(
        run.config, dump_yaml({**secrets.as_variables(values), "out": _absolute(run.path)})
    )


def save_split(run: Run, splits: Splits) -> None:
    if is_main_process():
        ids = {name: [entry.id for entry in splits.parts[name].entries] for name in _HELD_OUT}
        write_json(run.split, {"format": FORMAT, "train": splits.train.hash, **ids})


def check_split(run: Run, splits: Splits, config: Config) -> bool:
    """Refuse to split a run's data anew. Returns False if these are other data than its own."""
    if not (run.exists and run.has_work):
        return True
    saved = read_versioned(run.split, FORMAT) if run.split.exists() else None
    ids = {name: [entry.id for entry in part.entries] for name, part in splits.parts.items()}
    if saved and saved["train"] == splits.train.hash and all(saved[n] == ids[n] for n in _HELD_OUT):
        return True

    stored = Config.parse(_relocated(run), str(run.config))
    before, now = _split_settings(stored), _split_settings(config)
    changes = [f"{key}: {before[key]} -> {now[key]}" for key in now if before[key] != now[key]]
    held_out = {id_: name for name in _HELD_OUT for id_ in saved[name]} if saved else {}
    if moved := sum(held_out.get(id_, name) != name for name in ids for id_ in ids[name]):
        changes.append(f"{moved} held-out pairs would move to another split")
    sources = {_absolute(each.data.source or "") for each in (stored, config)}
    is_own = len(sources) == 1 or any(id_ in held_out for each in ids.values() for id_ in each)
    if changes and (is_own or stored.seed != config.seed or not saved):
        raise UsageError(
            "\n  ".join(
                [f"{run.path} was made with other settings, and keeps its split:", *changes]
            )
            + "\nLeave them as they were, or choose another --out. --rules takes this run's rules."
        )
    if not is_own:
        logger.warning(
            f"{run.path} was made from {stored.data.source}. Only this command uses other data."
        )
    elif saved:
        logger.warning(
            f"the data of {run.path} have changed. No held-out pair has moved into training."
        )
    return is_own


def _split_settings(config: Config) -> Values:
    keys = ("select_share", "test_share", "max_select", "max_test", "grouping")
    return {"seed": config.seed, **{f"data.{key}": getattr(config.data, key) for key in keys}}


def _unpacked(pack: Run, overrides: Mapping[str, Any]) -> Values:
    """Its paths start at its own folder. The reward finds its calibration beside the rules."""
    read_versioned(pack.pack_record, FORMAT)
    values = read_settings(pack.config, overrides)
    return _with_paths(
        values, lambda p: _absolute(pack.path / p) if (pack.path / p).exists() else p
    )


def _stored(run: Run, stage: str, overrides: Mapping[str, Any]) -> Values:
    values = _relocated(run)
    rules = None if "rules" in overrides else _rules_for(stage, run, values["rules"])
    return {**values, "rules": rules and str(rules)}


def _rules_for(stage: str, run: Run, brought: str | None) -> Path | str | None:
    """The rules that were brought or extracted, as the stages before this one have left them."""
    is_gone = brought and os.path.isabs(brought) and not os.path.exists(brought)
    grpo, select = run.stage("grpo"), run.stage("select")
    if _is_made_by(run, brought) or (is_gone and (select.finished or grpo.finished)):
        brought = None
    if stage == "extract" and (brought or run.stage("extract").path.exists()):
        return brought
    if stage == "select":
        return brought or (run.extracted_rules if run.stage("extract").finished else None)
    if stage != "audit" and grpo.has_work:
        return run.pinned_rules  # A newer version must not change a run that is under way.
    if brought and not (select.finished and _is_selected_from(run, brought)):
        return brought
    return run.latest_rules() or (run.pinned_rules if grpo.finished else None)


def _is_selected_from(run: Run, rules: str) -> bool:
    return RuleSet.load(rules).hash == RuleSet.load(run.selected_rules).parent


def _is_made_by(run: Run, rules: str | None) -> bool:
    made = (run.extracted_rules, run.selected_rules, run.pinned_rules)
    return rules is not None and Path(rules).resolve() in [file.resolve() for file in made]


def _with_training_defaults(own: Values, overrides: Mapping[str, Any], for_gpu: bool) -> Values:
    """For a run that has only worked on rules so far."""
    defaults = read_settings(_TRAINING_DEFAULTS, {"device": own["device"], **overrides}, for_gpu)
    training = {key: defaults[key] for key in _TRAINING_SECTIONS if key in defaults}
    return overlay(training, Config.parse(own, "settings").changed())


def _relocated(run: Run) -> Values:
    """A path moves with the run if it lay inside it, or if it is now found only beside it."""
    written = migrations.run_config(read_settings(run.config, {}))
    values = Config.parse(written, str(run.config)).model_dump(mode="json")
    origin = _absolute(values["out"] or run.path)

    def follow(path: str) -> str:
        relative = os.path.relpath(_absolute(path), origin)
        moved = _absolute(run.path / relative)
        was_inside = not relative.startswith(os.pardir)
        is_stage_file = relative.partition(os.sep)[0] in STAGES  # It may not be written yet.
        has_moved = _exists(moved) and (was_inside or not _exists(path))
        return moved if is_stage_file or has_moved else path

    return {**_with_paths(values, follow), "out": str(run.path)}


def _with_paths(values: Values, change: Callable[[str], str]) -> Values:
    for *section, key in _PATH_KEYS:
        holder = values
        for name in section:
            holder = holder.get(name) or {}
        is_served = key == "model" and holder.get("url") and section != ["reward_model"]
        path = holder.get(key)
        if path and not is_served and not (key == "source" and is_named_source(path)):
            values = merged(values, nested({".".join([*section, key]): change(path)}))
    return values


def _absolute(path: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _exists(path: str) -> bool:
    return os.path.exists(whole := _absolute(path)) or any(glob.iglob(whole, recursive=True))


def _beside_bundled(run: Run, own: Values, bundled: Values, name: str) -> tuple[Values, Values]:
    """The run's own config decides, since a release may change a bundled one.

    That gives only what no stage has used yet and, once training has begun, what the run left out.
    """
    begun = [entry for entry in TABLE.values() if run.stage(entry.name).has_work]
    settled = {"data", "seed", *(section for entry in begun for section in entry.settings)}
    has_trained = any(entry.name in TRAINING for entry in begun)
    in_use = set(Config.parse(own, str(run.config)).changed()) if has_trained else set()
    taken = {key: value for key, value in bundled.items() if key not in settled | in_use}
    if "reward" in settled and not run.stage("grpo").has_work and "reward" not in in_use:
        terms = {key: v for key, v in bundled.get("reward", {}).items() if key in FORM_TERMS}
        taken["reward"] = RewardConfig().model_dump(include=set(FORM_TERMS)) | terms
    whole = Config.parse(overlay(own, bundled), name)
    kept = Config.parse(overlay(own, taken), name)
    if differing := [key for key in bundled if getattr(whole, key) != getattr(kept, key)]:
        logger.info(
            f"{run.path} keeps its own settings, not {name}'s, for: {', '.join(differing)}."
        )
    return own if has_trained else {**own, "retired": {}}, taken


def _is_bundled(file: str | Path) -> bool:
    found = resources.resolve(file, "pipelines")
    shipped = resources.bundled("pipelines") / found.name
    return shipped.is_file() and shipped.read_bytes() == found.read_bytes()
