#!/usr/bin/env bash
# One node of eight GPUs: four train, two generate rollouts and two judge. It has not been run on
# GPUs. Run it from a folder that `autorule init` made; its arguments go to `autorule train`.
#
#   CONFIG=paper.yaml OUT=runs/paper bash pipelines/cluster/node.sh
set -euo pipefail

: "${CONFIG:=grpo.yaml}" "${OUT:=runs/node}" "${LAUNCHER:=pipelines/accelerate/fsdp.yaml}"
: "${TRAINER_GPUS:=0,1,2,3}" "${ROLLOUT_GPUS:=4,5}" "${JUDGE_GPUS:=6,7}"
: "${JUDGE_PORT:=8011}" "${ROLLOUT_PORT:=8000}" "${TRAINER_PORT:=29500}"

count() { tr ',' '\n' <<<"$1" | wc -l; }
judge_urls=$(seq -s, -f 'http://127.0.0.1:%g/v1' "$JUDGE_PORT" \
  $((JUDGE_PORT + $(count "$JUDGE_GPUS") - 1)))
rollout_url=http://127.0.0.1:$ROLLOUT_PORT/v1
job=(train --config "$CONFIG" --out "$OUT" --judge-url "$judge_urls"
  --set grpo.rollouts=server --set "grpo.rollout_url=$rollout_url" "$@")

# The trainer goes first, so that it can save while the servers are still there.
trainer=""
trap '[[ -n $trainer ]] && kill "$trainer" && wait "$trainer"; kill $(jobs -p) 2>/dev/null || true' EXIT

serve() {  # Starts a server and waits for its URLs. Fails if the server ends first.
  local urls=$1; shift
  autorule serve "$@" ${VLLM_PYTHON:+--python "$VLLM_PYTHON"} &
  local server=$!
  until autorule serve wait "$urls" --timeout 5 2>/dev/null; do kill -0 "$server"; done
}

train() {
  CUDA_VISIBLE_DEVICES=$TRAINER_GPUS accelerate launch --config_file "$LAUNCHER" \
    --num_processes "$(count "$TRAINER_GPUS")" --main_process_port "$TRAINER_PORT" \
    -m autorule "${job[@]}" "$@" &
  trainer=$!
  wait "$trainer" || { trainer=""; return 1; }
  trainer=""
}

serve "$judge_urls" judge --config "$CONFIG" --gpus "$JUDGE_GPUS" --port "$JUDGE_PORT"
autorule "${job[@]}" --dry-run --processes "$(count "$TRAINER_GPUS")"
train --stop-after rm
# The rollout server starts from the SFT model, whose vocabulary may have grown.
serve "$rollout_url" rollouts --config "$CONFIG" --out "$OUT" --gpus "$ROLLOUT_GPUS" \
  --port "$ROLLOUT_PORT"
train
