"""Every command as a function. `docs/python.md` describes them, and `cli` only calls and prints."""
