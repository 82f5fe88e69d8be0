"""The import path that verl's settings name."""

from autorule.integrations.verl import compute_score

__all__ = ["compute_score"]
