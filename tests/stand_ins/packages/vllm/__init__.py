"""A regular package, so that it comes before an installed vLLM."""
