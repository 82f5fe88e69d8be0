"""Responses x rules to verdicts. `load_judge` picks the back end from its settings."""

from autorule.judge.judging import RuleJudge
from autorule.judge.loading import judge_identity, judge_settings, load_judge
from autorule.judge.verdicts import Verdicts

__all__ = ["RuleJudge", "Verdicts", "judge_identity", "judge_settings", "load_judge"]
