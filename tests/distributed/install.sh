#!/usr/bin/env bash
# AutoRule and its `deepspeed` extra, into the environment that holds the CPU build of vLLM.
set -euo pipefail
venv=$1
DS_BUILD_OPS=0 "$venv/bin/pip" install --quiet --no-warn-conflicts --constraint constraints.txt \
  --editable ".[deepspeed]" hypothesis psutil pytest tensorboard uv
