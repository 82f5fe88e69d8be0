"""Flags that several commands share. Each is shorthand for one `--set`."""

from typing import Annotated, Any

import typer

from autorule.core.config import Config, parse_assignments

_KEYS = {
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
    "judge_key": "judge.api_key_env",
    "policy": "policy.model",
    "reward_model": "reward_model.model",
    "max_rules": "select.max_rules",
    "weights": "select.weights",
    "refine": "select.refine",
    "columns": "data.map",
    "skip_bad_rows": "data.skip_bad_rows",
    "rules": "rules",
    "out": "out",
}


def flag(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


ConfigFile = Annotated[str | None, flag("FILE", "A YAML config: a path, or a bundled name.")]
Assignments = Annotated[list[str] | None, flag("KEY=VALUE", "Override one setting.", "--set")]
SOURCES = "A file, folder or glob; - for stdin; a Hub id; or ultrafeedback, mt-bench, helpdesk."
Dataset = Annotated[str | None, flag("SOURCE", SOURCES)]
Columns = Annotated[
    list[str] | None, flag("FIELD=COLUMN", "Name a column, as in chosen=better.", "--map")
]
SkipBadRows = Annotated[
    bool | None, typer.Option("--skip-bad-rows", help="Count broken rows, and go on.")
]
Pairs = Annotated[int | None, flag("N", "How many training pairs the teacher studies.")]
Teacher = Annotated[str | None, flag("MODEL", "The model that writes the rules.")]
TeacherUrl = Annotated[str | None, flag("URL", "Its OpenAI base URL, usually ending in /v1.")]
Judge = Annotated[str | None, flag("MODEL", "The chat or entailment model that checks rules.")]
JudgeUrl = Annotated[str | None, flag("URL", "Its OpenAI base URL, usually ending in /v1.")]
Policy = Annotated[str | None, flag("MODEL", "The model to train.")]
RewardModel = Annotated[str | None, flag("MODEL", "A ready reward model, used as it is.")]
Rules = Annotated[str | None, flag("FILE", "A rule file, or a name from `autorule rules list`.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")]
Input = Annotated[str, flag("FILE", "JSONL rows of prompt and response.", "--input")]
Out = Annotated[str | None, flag("DIR", "The run directory. An existing run keeps its settings.")]


def settings(
    file: str | None,
    assignments: list[str] | None,
    *,
    stage: str = "grpo",
    recipe: str | None = None,
    for_gpu: bool = False,
    **flags: Any,
) -> Config:
    from autorule.pipeline.settings import load_config

    overrides = {_KEYS[name]: value for name, value in flags.items() if value not in (None, [])}
    overrides = {**parse_assignments(assignments or []), **overrides}
    return load_config(file, overrides, stage=stage, recipe=recipe, for_gpu=for_gpu)
