"""SFT, the reward model and GRPO, each a thin stage around TRL's stock trainer."""
