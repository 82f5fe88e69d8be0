"""The one reward that training, the audit, the server and `score` all call."""

from autorule.reward.formula import Scores
from autorule.reward.reward import RuleReward, reward_model_source, reward_recipe

__all__ = ["RuleReward", "Scores", "reward_model_source", "reward_recipe"]
