"""Preference pairs: where they come from, their layouts, and the three-way split."""

from autorule.data.pairs import PreferencePair, to_response
from autorule.data.sources import dataset_name, load_splits
from autorule.data.splits import Split, Splits

__all__ = ["PreferencePair", "Split", "Splits", "dataset_name", "load_splits", "to_response"]
