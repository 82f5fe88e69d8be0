"""MetaRuleGPT: a small transformer that learns the rules of arithmetic, and applies them in a loop.

`training` holds what it is taught. `solver` lays a problem out in windows, `model` rewrites them,
and `gate` checks each rewrite. Nothing else sees the rules. See docs/arithmetic.md.
"""
