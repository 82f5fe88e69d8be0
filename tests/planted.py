"""Pairs with known preferences, and exact rules that see them without a judge."""

import importlib.util
from pathlib import Path

from autorule import Rule, RuleSet

_GENERATOR = Path(__file__).parent.parent / "experiments/quickstart/helpdesk.py"
_spec = importlib.util.spec_from_file_location("helpdesk", _GENERATOR)
helpdesk = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(helpdesk)


def pattern_rules(patterns, file="rules.yaml"):
    rules = [
        Rule(id=name, text=f"The reply says {name}.", check={"regex": pattern, "ignore_case": True})
        for name, pattern in patterns.items()
    ]
    RuleSet(name="planted", rules=rules).save(file)
    return file


def word_rules(*words, file="rules.yaml"):
    return pattern_rules({word: word for word in words}, file)
