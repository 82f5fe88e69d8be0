#!/usr/bin/env bash
# Puts verl's and OpenRLHF's source in a folder, without their GPU dependencies.
set -euo pipefail
.venv/bin/pip install --quiet --no-deps --upgrade --target "$1" verl==0.9.1 openrlhf==0.11.2
.venv/bin/pip install --quiet aiohttp  # OpenRLHF posts with it.
