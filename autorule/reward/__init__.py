"""The one reward that training, the audit, the server and `score` all call."""

from autorule.reward.combined import Reward
from autorule.reward.opening import reward_model_source, reward_recipe
from autorule.reward.scores import Scores

__all__ = ["Reward", "Scores", "reward_model_source", "reward_recipe"]
