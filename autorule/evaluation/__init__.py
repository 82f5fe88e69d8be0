"""Compare the policy before and after GRPO on held-out prompts."""

from autorule.evaluation.stage import BeforeAndAfter

__all__ = ["BeforeAndAfter"]
