"""Measure rules on held-out pairs, and keep those that earn their place."""

from autorule.audit.selection import Selection
from autorule.audit.stage import Audit

__all__ = ["Audit", "Selection"]
