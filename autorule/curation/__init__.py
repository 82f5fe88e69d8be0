"""Work on data with rules, and no training: inspect, export, score, rank and review."""
