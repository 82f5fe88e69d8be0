"""One folder with all that a run's reward needs, and none of its pairs or checkpoints."""

import shutil
from pathlib import Path
from typing import Any

from autorule.core import migrations, secrets
from autorule.core.config import Config, JudgeConfig
from autorule.core.errors import UsageError
from autorule.core.files import write_atomic, write_json
from autorule.core.models import Pretrained
from autorule.core.run import FORMAT, Run
from autorule.core.schema import dump_yaml
from autorule.core.tables import as_text, markdown_table
from autorule.judge.loading import local_source
from autorule.reward import RuleReward, reward_model_source
from autorule.rules import RuleSet

_LEFT_OUT = shutil.ignore_patterns(".*", "checkpoint*", "training_args.bin", "*.jsonl")
_OF_THE_TRAINER = ("max_completion_length", "chat_template_kwargs")
_OF_THIS_MACHINE = {"cache_dir"}


def pack(config: Config, out: Path) -> Path:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} is not empty. Choose another --out.")
    reward = RuleReward(config)
    draft = out.with_name(f".{out.name}.packing")  # A half-made folder must not pass for a reward.
    shutil.rmtree(draft, ignore_errors=True)
    try:
        values = _filled(Run(draft), config, reward)
        stored = {"format": migrations.CONFIG_FORMAT, **secrets.as_variables(values)}
        write_atomic(Run(draft).config, dump_yaml(stored))
        write_atomic(draft / "README.md", _card(reward.rules, values))
        draft.replace(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return out


def _filled(folder: Run, config: Config, reward: RuleReward) -> dict[str, Any]:
    """Copies the parts in. Returns their settings, with paths from the folder."""
    reward.rules.save(folder.path / "rules.yaml")
    own = config.grpo.model_dump(include={"length_penalty"}, exclude_none=True)
    own["trainer"] = {k: v for k, v in config.grpo.trainer.items() if k in _OF_THE_TRAINER}
    values = {"rules": "rules.yaml", "reward": config.reward.changed(), "grpo": own}
    values |= {"dtype": config.dtype, "sft": {"enabled": False}, "rm": {"enabled": False}}
    if reward.checklist_column:
        values["data"] = {"map": {"rules": reward.checklist_column}}
    if reward.rules.needs_judge or reward.checklist_column:
        values["judge"] = _judge(config.judge, config, folder.path / "judge")
    measured: dict[str, Any] = {}
    if source := reward_model_source(config):
        values["reward_model"] = config.reward_model.changed() | _model(
            source, folder.path / "reward_model"
        )
        reward.calibration.save(folder.packed_calibration)
    if config.reward.relative_length:
        measured["chosen_length"] = reward.form.chosen_length
    if encoder := reward.policy.encoder:
        encoder.tokenizer.save_pretrained(folder.path / "policy_tokenizer")
        values["policy"] = {"model": "policy_tokenizer"}
    write_json(folder.pack_record, {"format": FORMAT, **measured})
    return values


def _judge(settings: JudgeConfig, config: Config, target: Path) -> dict[str, Any]:
    values = {k: v for k, v in settings.changed().items() if k not in _OF_THIS_MACHINE}
    if not settings.url:  # Named, since the default judge depends on the device.
        values |= _model(local_source(settings, config.hardware), target)
    if settings.tokenizer and Path(settings.tokenizer).is_dir():
        values["tokenizer"] = f"{target.name}_tokenizer"
        Pretrained(settings.tokenizer).tokenizer().save_pretrained(
            target.with_name(values["tokenizer"])
        )
    if settings.fallback:
        values["fallback"] = _judge(settings.fallback, config, target.with_name("fallback"))
    return values


def _model(source: Pretrained, target: Path) -> dict[str, Any]:
    """A local model is copied, and one on the Hub is pinned to its commit."""
    if not Path(source.location).is_dir():
        return {"model": source.name, "revision": source.identity.rpartition("@")[2]}
    if source.adapter:
        raise UsageError(
            f"{source.name} is an adapter, which needs its base. Name the merged model instead."
        )
    # Under its own name, which is a part of the identity that thresholds were fitted to.
    name = Path(source.location).resolve().name
    shutil.copytree(source.location, target / name, ignore=_LEFT_OUT)
    return {"model": f"{target.name}/{name}", "revision": None}


def _card(rules: RuleSet, values: dict[str, Any]) -> str:
    parts = [
        [title, values[role].get("model") or "A server"]
        for title, role in (("Judge", "judge"), ("Reward model", "reward_model"))
        if role in values
    ]
    parts += [[f"reward.{key}", value] for key, value in values["reward"].items()]
    return f"""---
{dump_yaml({"tags": ["autorule", "reward-model"]})}---

# The reward {as_text(rules.name)}, version {rules.version}

It scores a reply by these rules. Each model's own licence and limits apply.

{markdown_table(["Rule", "Weight"], [[rule.label, f"{rule.weight:g}"] for rule in rules.rules])}

{markdown_table(["Part", "Setting"], parts) if parts else ""}

```python
from autorule import Reward

reward = Reward.from_config("config.yaml")  # This folder's, wherever it is.
reward.score(["A prompt"], ["A reply"])
```
"""
