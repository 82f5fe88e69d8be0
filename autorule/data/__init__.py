"""Preference pairs: where they come from, their layouts, and the three-way split."""

from autorule.data.layouts import to_prompt, to_response
from autorule.data.pairs import PreferencePair, Split, Splits
from autorule.data.sources import dataset_name, load_splits

__all__ = [
    "PreferencePair",
    "Split",
    "Splits",
    "dataset_name",
    "load_splits",
    "to_prompt",
    "to_response",
]
