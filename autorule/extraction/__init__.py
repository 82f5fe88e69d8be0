"""From preference pairs to rules: reason, extract, merge."""
