#!/usr/bin/env bash
# Four nodes of eight GPUs: one judges, one generates rollouts and the rest train. It has not been
# run on a cluster. Submit it from a folder that `autorule init` made on storage that all nodes
# share; its arguments go to `autorule train`. Near its time limit it saves, and is requeued.
#
#   CONFIG=paper.yaml OUT=runs/paper sbatch pipelines/cluster/slurm.sbatch
#
#SBATCH --job-name=autorule
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=48:00:00
#SBATCH --signal=B:USR1@1200
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${CONFIG:=grpo.yaml}" "${OUT:=runs/slurm}" "${LAUNCHER:=pipelines/accelerate/multi_node.yaml}"
: "${GPUS_PER_NODE:=8}" "${JUDGE_PORT:=8011}" "${ROLLOUT_PORT:=8000}" "${TRAINER_PORT:=29500}"
: "${START_SECONDS:=1800}"

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
judge_node=${nodes[0]} rollout_node=${nodes[1]} trainer_nodes=("${nodes[@]:2}")
processes=$((${#trainer_nodes[@]} * GPUS_PER_NODE))
gpus=$(seq -s, 0 $((GPUS_PER_NODE - 1)))
judge_urls=$(seq -s, -f "http://$judge_node:%g/v1" "$JUDGE_PORT" $((JUDGE_PORT + GPUS_PER_NODE - 1)))
rollout_url=http://$rollout_node:$ROLLOUT_PORT/v1
JUDGE_KEY=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
export JUDGE_KEY
job=(train --config "$CONFIG" --out "$OUT" --judge-url "$judge_urls" --set judge.api_key_env=JUDGE_KEY
  --set grpo.rollouts=server --set "grpo.rollout_url=$rollout_url" "$@")
vllm=(--config "$CONFIG" --gpus "$gpus" ${VLLM_PYTHON:+--python "$VLLM_PYTHON"})
rollouts=(rollouts "${vllm[@]}" --out "$OUT" --host "$rollout_node" --port "$ROLLOUT_PORT")
previous=""  # The server needs the job's policy and lengths too.
for each in "$@"; do
  [[ $previous =~ ^--(set|policy)$ || $each =~ ^--(set|policy)(=|$) ]] && rollouts+=("$each")
  previous=$each
done

# Slurm kills a job 30 seconds after SIGTERM, which is too soon for a large checkpoint. So USR1
# comes 20 minutes earlier, and a file asks the trainers to finish their step and save.
launchers=()
requeue() {
  mkdir -p "$OUT" && touch "$OUT/STOP"
  for launcher in "${launchers[@]}"; do wait "$launcher" || true; done
  scontrol requeue "$SLURM_JOB_ID"
  exit 143
}
trap requeue USR1
rm -f "$OUT/STOP"
# On pre-emption Slurm sends SIGTERM to every step itself. Stay for whatever grace time it gives.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=1200
trap 'wait; exit 143' TERM
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT

on_one_node=(srun --nodes=1 --ntasks=1 --gpus-per-node="$GPUS_PER_NODE")

serve() {  # Starts a server on a node and waits for its URLs.
  local node=$1 urls=$2 deadline=$((SECONDS + START_SECONDS)); shift 2
  "${on_one_node[@]}" --nodelist="$node" autorule serve "$@" &
  local server=$!
  until autorule serve wait "$urls" --timeout 5 2>/dev/null; do
    kill -0 "$server" 2>/dev/null && ((SECONDS < deadline)) ||
      { echo "The $1 server stopped, or was not up in START_SECONDS. See its log above." >&2; exit 1; }
  done
}

train() {
  local rank
  for rank in "${!trainer_nodes[@]}"; do
    "${on_one_node[@]}" --nodelist="${trainer_nodes[rank]}" accelerate launch --config_file "$LAUNCHER" \
      --num_machines "${#trainer_nodes[@]}" --num_processes "$processes" --machine_rank "$rank" \
      --main_process_ip "${trainer_nodes[0]}" --main_process_port "$TRAINER_PORT" \
      -m autorule "${job[@]}" "$@" &
    launchers+=($!)
  done
  for launcher in "${launchers[@]}"; do wait "$launcher"; done
  launchers=()
}

serve "$judge_node" "$judge_urls" judge "${vllm[@]}" --host "$judge_node" --port "$JUDGE_PORT" \
  --api-key-env JUDGE_KEY
"${on_one_node[@]}" --nodelist="$rollout_node" autorule serve "${rollouts[@]}" --dry-run
"${on_one_node[@]}" --nodelist="${trainer_nodes[0]}" autorule "${job[@]}" --dry-run \
  --launcher "$LAUNCHER" --processes "$processes" --main-process-port "$TRAINER_PORT"
train --stop-after rm
# The rollout server starts from the SFT model, whose vocabulary may have grown.
serve "$rollout_node" "$rollout_url" "${rollouts[@]}"
train
