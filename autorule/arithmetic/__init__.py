"""MetaRuleGPT: a small transformer that learns the rules of arithmetic, and applies them in a loop.

`rulebook` is what it is taught. `solver` lays a problem out in windows, `model` rewrites them,
and `gate` checks each rewrite. Only training imports the rulebook. See docs/arithmetic.md.
"""
