"""The one reward that training and `score` call, and the reward model inside it."""

from autorule.reward.combined import Reward, Scores

__all__ = ["Reward", "Scores"]
