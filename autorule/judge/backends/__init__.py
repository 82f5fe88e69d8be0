"""One module for each kind of judge. Each gives `Verdicts` for responses x rules."""
