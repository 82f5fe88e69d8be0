"""Compare policies on held-out prompts. `stage` runs an evaluation; `winrate` needs no model."""
