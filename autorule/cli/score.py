"""The commands that judge a file of replies."""

import json
import sys
from collections import Counter
from typing import Annotated

import numpy as np
import typer

from autorule.cli import options, spending
from autorule.core.chat import Response
from autorule.core.config import parse_columns
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.files import json_line
from autorule.core.logs import logger
from autorule.data.columns import beside
from autorule.data.replies import read_candidates, read_replies
from autorule.rules import RuleSet

_CHUNK_ROWS = 64
# Some rows lack these, and a user's column must have one name in every row.
_ADDED = ("vetoed_by", "not_applicable", "missing", "notes")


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
    dry_run: spending.DryRun = False,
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
    named = parse_columns(columns or [], ["prompt", "response", "rules"])
    answered = read_replies(input_file, named, settings.data.map.get("rules"))
    responses = [each.response for each in answered]

    from autorule.judge.explaining import Explainer, foresee_reasons
    from autorule.judge.verdicts import warn_of_constant_rules
    from autorule.reward.forecast import foresee
    from autorule.reward.reward import RuleReward, shared_rules

    shared = shared_rules(settings, any(each.checklist for each in responses))
    if dry_run:
        forecast = foresee(settings, "score", responses, shared.rules)
        if explain:
            foresee_reasons(forecast, settings.judge, responses, shared.rules)
        spending.print_forecast(forecast)
        return
    options.quieten(settings)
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
        for row, (_, own_columns) in zip(rows, answered[start : start + _CHUNK_ROWS], strict=True):
            scored += row["score"] is not None
            print(json_line(beside(own_columns, row, _ADDED)))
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


def rank(
    input_file: Annotated[str, options.flag("FILE", "Rows of prompt and responses.", "--input")],
    rules: options.Rules = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    reward_model: options.RewardModel = None,
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Write each row's best and worst, as a pair for DPO.")
    ] = False,
    min_margin: options.MinMargin = 0,
    probabilities: options.ByProbability = True,
    columns: Annotated[
        list[str] | None,
        options.flag("FIELD=COLUMN", "Name the column of prompt, responses or rules.", "--map"),
    ] = None,
    dry_run: spending.DryRun = False,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Pick the best of several replies to each prompt, or make DPO pairs of them."""
    settings = options.settings(
        config,
        assignments,
        rules=rules,
        judge=judge,
        judge_url=judge_url,
        reward_model=reward_model,
    ).with_values({"reward.probabilities": probabilities})
    if min_margin and not pairs:
        raise UsageError("--min-margin is for --pairs. Add that, or leave it out.")
    named = parse_columns(columns or [], ["prompt", "responses", "rules"])
    rows = read_candidates(input_file, named, settings.data.map.get("rules"))
    responses = [each for row in rows for each in row.responses.values()]

    from autorule.evaluation import ranking
    from autorule.reward.forecast import foresee
    from autorule.reward.reward import RuleReward, shared_rules

    shared = shared_rules(settings, any(each.checklist for each in responses))
    if dry_run:
        spending.print_forecast(foresee(settings, "rank", responses, shared.rules))
        return
    options.quieten(settings)
    as_text, written = all(row.is_text for row in rows), 0
    for ranked in ranking.rank(RuleReward(settings, shared), rows):
        if row := ranked.pair(min_margin, as_text) if pairs else ranked.row():
            print(json_line(row))
            written += 1
    logger.info(f"Ranked {len(responses):,} replies to {len(rows):,} prompts.")
    if pairs:
        logger.info(f"Wrote {written:,} pairs. {len(rows) - written:,} prompts had only ties.")


def compare_layouts(
    input_file: options.Input,
    rules: options.Rules = "general",
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    dry_run: spending.DryRun = False,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Report how well a judge's verdicts agree between the fast layout and the paper's."""
    settings = options.settings(config, assignments, judge=judge, judge_url=judge_url)
    responses, rule_set = read_responses(input_file), RuleSet.load(str(rules))

    from autorule.judge import layouts

    if dry_run:
        spending.print_forecast(
            layouts.foresee(settings.judge, settings.hardware, responses, rule_set.rules)
        )
        return
    found = layouts.compare_layouts(settings.judge, settings.hardware, responses, rule_set.rules)
    print(json.dumps(found, indent=2))


def read_responses(file: str) -> list[Response]:
    return [each.response for each in read_replies(file, {})]
