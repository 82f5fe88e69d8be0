"""The reward inside other trainers and behind HTTP, and the launcher of vLLM."""
