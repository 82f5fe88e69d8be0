"""From preference pairs to rules: reason, extract, merge."""

from autorule.extraction.stage import Extraction, NoRulesError

__all__ = ["Extraction", "NoRulesError"]
