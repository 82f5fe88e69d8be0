"""Measure rules on held-out pairs, try to game them, and compare one audit with the last."""
