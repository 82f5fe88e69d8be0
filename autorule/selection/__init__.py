"""Keep the rules that matter. `stepwise` chooses, and `stage` gathers its evidence."""
