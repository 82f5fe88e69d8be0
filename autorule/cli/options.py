"""Flags that several commands share. Each is shorthand for one `--set`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from autorule.config import Config, parse_assignments
from autorule.run import load_config

_KEYS = {
    "dataset": "data.source",
    "pairs": "extract.pairs",
    "teacher": "teacher.model",
    "teacher_url": "teacher.url",
    "judge": "judge.model",
    "judge_url": "judge.url",
    "policy": "policy.model",
    "reward_model": "reward_model.model",
    "rules": "rules",
    "out": "out",
}


def _flag(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


ConfigFile = Annotated[str | None, _flag("FILE", "A YAML config: a path, or a bundled name.")]
Assignments = Annotated[list[str] | None, _flag("KEY=VALUE", "Override one setting.", "--set")]
Dataset = Annotated[
    str | None,
    _flag(
        "SOURCE", "ultrafeedback, mt-bench, helpdesk, a Hub id, or a JSONL, JSON or Parquet file."
    ),
]
Pairs = Annotated[int | None, _flag("N", "How many training pairs the teacher studies.")]
Teacher = Annotated[str | None, _flag("MODEL", "The model that writes the rules.")]
TeacherUrl = Annotated[str | None, _flag("URL", "Its OpenAI base URL, ending in /v1.")]
Judge = Annotated[str | None, _flag("MODEL", "The chat or entailment model that checks rules.")]
JudgeUrl = Annotated[str | None, _flag("URL", "Its OpenAI base URL, ending in /v1.")]
Policy = Annotated[str | None, _flag("MODEL", "The model to train.")]
RewardModel = Annotated[str | None, _flag("MODEL", "A ready reward model, used as it is.")]
Rules = Annotated[str | None, _flag("FILE", "A rule file, or a name from `autorule rules list`.")]
Input = Annotated[str, _flag("FILE", "JSONL rows of prompt and response.", "--input")]
Out = Annotated[str | None, _flag("DIR", "The run directory.")]


def settings(file: str | None, assignments: list[str] | None, **flags: Any) -> Config:
    overrides = {_KEYS[flag]: value for flag, value in flags.items() if value is not None}
    return load_config(file, {**parse_assignments(assignments or []), **overrides})


def with_default_out(config: Config, file: str | None) -> Config:
    return config.with_values({"out": config.out or Path("runs") / Path(str(file)).stem})
