"""The commands that judge a file of replies."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from autorule.cli import options
from autorule.core import resources
from autorule.core.chat import Response
from autorule.core.config import parse_columns
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.logs import logger
from autorule.data import to_response
from autorule.data.readers import STDIN, read_records
from autorule.data.winners import plain
from autorule.rules import RuleSet

_CHUNK_ROWS = 64


def score(
    input_file: options.Input,
    rules: options.Rules = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    reward_model: options.RewardModel = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add how likely each rule is to be met.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add a chat judge's reasons, at a call a verdict.")
    ] = False,
    columns: Annotated[
        list[str] | None,
        options.flag("FIELD=COLUMN", "Name the column of prompt, response or rules.", "--map"),
    ] = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Check replies against rules, and print one JSON row for each."""
    settings = options.settings(
        config,
        assignments,
        rules=rules,
        judge=judge,
        judge_url=judge_url,
        reward_model=reward_model,
    )
    responses = read_responses(input_file, columns or [], settings.data.map.get("rules"))
    shared = None
    if not settings.rules and any(each.checklist for each in responses):
        shared = RuleSet.model_construct(name="none", rules=())

    from autorule.core.models import hide_brief_progress_bars
    from autorule.judge.explaining import Explainer
    from autorule.judge.verdicts import warn_of_constant_rules
    from autorule.reward import RuleReward

    if not settings.judge.url:
        hide_brief_progress_bars()
    reward = RuleReward(settings, shared)
    failures: Counter[str] = Counter()
    scored = shortened = 0
    passed = []
    can_explain = explain and reward.judge.is_generative
    explainer = Explainer(settings.judge, settings.hardware) if can_explain else None
    if explain and not explainer:
        logger.warning("only a chat judge gives reasons. Name one with --judge or --judge-url.")
    for start in range(0, len(responses), _CHUNK_ROWS):
        scores = reward.evaluate(chunk := responses[start : start + _CHUNK_ROWS])
        passed.append(scores.verdicts.passed)
        failures += scores.verdicts.failures
        shortened += sum(scores.verdicts.shortened)
        rows = scores.rows(probabilities)
        if explainer:
            reasons = explainer.reasons(reward.as_scored(chunk), scores.verdicts)
            rows = [row | {"reasons": each} for row, each in zip(rows, reasons, strict=True)]
        for row in rows:
            scored += row["score"] is not None
            print(json.dumps(row))
        sys.stdout.flush()

    if shortened:
        logger.warning(f"{shortened} conversations were shortened in the middle to fit the judge.")
    for reason, count in failures.most_common(3):
        logger.warning(f"{count} verdicts are missing: {reason}")
    for reason, count in explainer.failures.most_common(1) if explainer else ():
        logger.warning(f"{count} reasons are missing: {reason}")
    warn_of_constant_rules(reward.rules.rules, np.vstack(passed))
    if not scored:
        raise AutoRuleError("No row could be scored. Fix the judge's failure above, and try again.")
    own = " and their own" if any(each.checklist for each in responses) else ""
    logger.info(
        f"Scored {scored} of {len(responses)} rows on {len(reward.rules.rules)} rules{own}."
    )


def compare_layouts(
    input_file: options.Input,
    rules: options.Rules = "general",
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Report how well a judge's verdicts agree between the fast layout and the paper's."""
    settings = options.settings(config, assignments, judge=judge, judge_url=judge_url)
    responses, rule_set = read_responses(input_file), RuleSet.load(str(rules))

    from autorule.judge import layouts

    found = layouts.compare_layouts(settings.judge, settings.hardware, responses, rule_set.rules)
    print(json.dumps(found, indent=2))


def read_responses(
    file: str, columns: Sequence[str] = (), checklists: str | None = None
) -> list[Response]:
    """`columns` is `--map`, and each must be found. The config's `checklists` column need not."""
    named = parse_columns(columns, ["prompt", "response", "rules"])
    prompt, response = (plain(named.get(field, field)) for field in ("prompt", "response"))
    own = plain(named.get("rules") or checklists or "")
    is_stream = file == STDIN or Path(file).is_fifo()
    path = Path(file) if is_stream else resources.resolve(file, "samples")
    responses, has_column = [], False
    for where, row in read_records(path, prompt, response):
        has_column |= own in row
        responses.append(to_response(row[prompt], row[response], where, own and row.get(own)))
    if "rules" in named and not has_column:
        raise UsageError(f"--map names {named['rules']}, which no row of {file} has. Check it.")
    return responses
