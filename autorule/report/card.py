"""The trained policy's model card. It holds rules and figures, and no pair, reply or local path."""

import re
from pathlib import Path

from autorule.core.config import Config
from autorule.core.files import digest, write_atomic
from autorule.core.run import Run
from autorule.core.schema import dump_yaml
from autorule.core.tables import as_text, markdown_table
from autorule.report.verdict import verdict_on
from autorule.report.view import RunView

_SEAL = re.compile(
    r"(.*)<!-- AutoRule rewrites this card until it is edited: (\w+) -->\n", re.DOTALL
)


def write_model_card(run: Run) -> None:
    file = run.stage("grpo").model / "README.md"
    if file.parent.is_dir() and not _is_edited(file):
        text = _card(RunView(run, with_text=False))
        write_atomic(
            file, f"{text}<!-- AutoRule rewrites this card until it is edited: {digest(text)} -->\n"
        )


def _is_edited(file: Path) -> bool:
    if not file.exists():
        return False
    sealed = _SEAL.fullmatch(file.read_text(encoding="utf-8", errors="replace"))
    return not sealed or digest(sealed[1]) != sealed[2]


def _card(view: RunView) -> str:
    grpo, rules, verdict = view.stages["grpo"], view.rule_set, verdict_on(view)
    assert rules
    base = _name(view.stages.get("sft", grpo)["models"]["policy"])
    header = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    header |= (
        {"base_model": base} if "/" in base else {}
    )  # A folder's name means nothing to the Hub.
    rows = [
        [rule.label, "veto" if rule.kind == "veto" else f"{rule.weight:g}"] for rule in rules.rules
    ]
    warnings = "".join(f"\n- **Warning.** {as_text(each)}" for each in verdict.warnings)
    steps = view.training["kept_step"]
    training = "SFT and " * ("sft" in view.stages) + f"{steps:,} steps of GRPO"
    return f"""---
{dump_yaml({**header, "tags": ["autorule", "grpo", "trl"]})}---

# {as_text(base.rpartition("/")[2])}, trained on rules

{as_text(base)} after {training} with AutoRule. That model's licence and limits still apply.

## Results

{as_text(verdict.headline)} Intervals are 95%.

{markdown_table(["Measure", "Result"], [*verdict.evidence.items()]) if verdict.evidence else ""}
{warnings}

## Rules

{as_text(rules.name)}, version {rules.version}, hash {rules.hash}.

{markdown_table(["Rule", "Weight"], rows)}

## Data

{markdown_table(["Used for", "Data"], _data(view))}

## Reward

{markdown_table(["Part", "Setting"], _reward(view))}

"""


def _data(view: RunView) -> list[tuple[str, str]]:
    name = Path(Config.load(view.run.config).data.source or "data in memory").name
    counts = {stage: record["counts"] for stage, record in view.stages.items()}
    uses = (
        ("Finding the rules", "extract", "pairs"),
        ("Selecting them", "select", "pairs"),
        ("SFT", "sft", "rows"),
        ("The reward model", "rm", "rows"),
        ("GRPO", "grpo", "prompts"),
    )
    return [
        (use, f"{count:,} {unit.replace('rows', 'pairs')} of {name}")
        for use, stage, unit in uses
        if (count := counts.get(stage, {}).get(unit))
    ]


def _reward(view: RunView) -> list[tuple[str, object]]:
    """From the stage's own record: the run's config may have changed since."""
    grpo = view.stages["grpo"]
    settings, models = (
        Config.parse({"reward": grpo["settings"]["reward"]}, "grpo").reward,
        grpo["models"],
    )
    model = _name(models.get("reward_model", ""))
    if base := view.stages.get("rm", {}).get("models", {}).get("base"):
        model = f"Trained on the pairs, from {_name(base)}"
    formula = f"{settings.alpha:g} x the rule score {settings.beta:+g}"
    return [
        ("Formula", formula + ", plus the reward model's standardised score" * bool(model)),
        ("Judge", _name(models.get("judge", "None: every rule is an exact check"))),
        ("Reward model", model or "None"),
        *((f"reward.{key}", value) for key, value in settings.changed("alpha", "beta").items()),
        *grpo["retired"].items(),
    ]


def _name(identity: str) -> str:
    return identity.partition("@")[0]
