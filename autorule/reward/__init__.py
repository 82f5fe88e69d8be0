"""The one reward that training, the audit, the server and `score` all call."""

from autorule.reward.reward import RuleReward, reward_model_source, reward_recipe
from autorule.reward.scores import Scores

__all__ = ["RuleReward", "Scores", "reward_model_source", "reward_recipe"]
