"""Keep the rules that matter. `stepwise` chooses among given ones, and `discovery` seeks more."""
