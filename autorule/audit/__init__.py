"""Measure rules on held-out pairs (`stage`), and keep those that matter (`selection`)."""
