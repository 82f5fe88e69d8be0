"""Runs in every process of a launched test. Each rank gets what `STAND_INS` names."""

import os
from importlib import import_module

if "RANK" in os.environ:
    for name in os.environ.get("STAND_INS", "").split():
        getattr(import_module("in_each_rank"), name)()
