"""The one reward that training, the audit, the server and `score` all call."""

from autorule.reward.formula import Scores
from autorule.reward.reward import RuleReward, reward_fingerprint, reward_model_source

__all__ = ["RuleReward", "Scores", "reward_fingerprint", "reward_model_source"]
