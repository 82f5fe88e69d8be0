#!/usr/bin/env bash
# One node of eight GPUs: four train, two generate rollouts and two judge. It has not been run on
# GPUs. Run it from a folder that `autorule init` made; its arguments go to `autorule train`.
#
#   CONFIG=paper.yaml OUT=runs/paper bash pipelines/cluster/node.sh
set -euo pipefail

: "${CONFIG:=grpo.yaml}" "${OUT:=runs/node}" "${LAUNCHER:=pipelines/accelerate/fsdp.yaml}"
: "${TRAINER_GPUS:=0,1,2,3}" "${ROLLOUT_GPUS:=4,5}" "${JUDGE_GPUS:=6,7}"
: "${JUDGE_PORT:=8011}" "${ROLLOUT_PORT:=8000}" "${TRAINER_PORT:=29500}" "${START_SECONDS:=1800}"

count() { tr ',' '\n' <<<"$1" | wc -l; }
processes=$(count "$TRAINER_GPUS")
judge_urls=$(seq -s, -f 'http://127.0.0.1:%g/v1' "$JUDGE_PORT" \
  $((JUDGE_PORT + $(count "$JUDGE_GPUS") - 1)))
rollout_url=http://127.0.0.1:$ROLLOUT_PORT/v1
job=(train --config "$CONFIG" --out "$OUT" --judge-url "$judge_urls"
  --set grpo.rollouts=server --set "grpo.rollout_url=$rollout_url" "$@")
vllm=(--config "$CONFIG" ${VLLM_PYTHON:+--python "$VLLM_PYTHON"})
rollouts=(rollouts "${vllm[@]}" --out "$OUT" --gpus "$ROLLOUT_GPUS" --port "$ROLLOUT_PORT")
previous=""  # The server needs the job's policy and lengths too.
for each in "$@"; do
  [[ $previous =~ ^--(set|policy)$ || $each =~ ^--(set|policy)(=|$) ]] && rollouts+=("$each")
  previous=$each
done

# The trainer stops first, and by a file: after a signal, accelerate gives it 30 seconds to save.
trainer=""
finish() {
  if [[ -n $trainer ]]; then mkdir -p "$OUT" && touch "$OUT/STOP" && wait "$trainer"; fi || true
  kill $(jobs -p) 2>/dev/null || true
}
trap finish EXIT
rm -f "$OUT/STOP"

serve() {  # Starts a server and waits for its URLs.
  local urls=$1 deadline=$((SECONDS + START_SECONDS)); shift
  autorule serve "$@" &
  local server=$!
  until autorule serve wait "$urls" --timeout 5 2>/dev/null; do
    kill -0 "$server" 2>/dev/null && ((SECONDS < deadline)) ||
      { echo "The $1 server stopped, or was not up in START_SECONDS. See its log above." >&2; exit 1; }
  done
}

train() {
  CUDA_VISIBLE_DEVICES=$TRAINER_GPUS accelerate launch --config_file "$LAUNCHER" \
    --num_processes "$processes" --main_process_port "$TRAINER_PORT" -m autorule "${job[@]}" "$@" &
  trainer=$!
  wait "$trainer" || { trainer=""; return 1; }
  trainer=""
}

serve "$judge_urls" judge "${vllm[@]}" --gpus "$JUDGE_GPUS" --port "$JUDGE_PORT"
autorule serve "${rollouts[@]}" --dry-run
CUDA_VISIBLE_DEVICES=$TRAINER_GPUS autorule "${job[@]}" --dry-run --launcher "$LAUNCHER" \
  --processes "$processes" --main-process-port "$TRAINER_PORT"
train --stop-after rm
# The rollout server starts from the SFT model, whose vocabulary may have grown.
serve "$rollout_url" "${rollouts[@]}"
train
