"""Responses x rules to verdicts. `open_judge` picks the back end from the config."""

from autorule.judge.dispatch import RuleJudge
from autorule.judge.loading import GPU_JUDGE, judge_identity, judge_settings, open_judge
from autorule.judge.verdicts import Judge, Verdicts

__all__ = [
    "GPU_JUDGE",
    "Judge",
    "RuleJudge",
    "Verdicts",
    "judge_identity",
    "judge_settings",
    "open_judge",
]
