"""From preference pairs to rules: reason, extract, merge."""

from autorule.extraction.stage import Extraction

__all__ = ["Extraction"]
