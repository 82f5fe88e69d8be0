"""SFT, the reward model and GRPO, each a thin stage around TRL's stock trainer."""

from autorule.training.grpo import Grpo
from autorule.training.reward_model import RewardModelling
from autorule.training.sft import Sft

__all__ = ["Grpo", "RewardModelling", "Sft"]
