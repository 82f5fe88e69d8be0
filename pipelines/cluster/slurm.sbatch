#!/usr/bin/env bash
# Four nodes of eight GPUs: one judges, one generates rollouts and the rest train. It has not been
# run on a cluster. Submit it from a folder that `autorule init` made on storage that all nodes
# share; its arguments go to `autorule train`. A requeued job resumes.
#
#   CONFIG=paper.yaml OUT=runs/paper sbatch pipelines/cluster/slurm.sbatch
#
#SBATCH --job-name=autorule
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=48:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${CONFIG:=grpo.yaml}" "${OUT:=runs/slurm}" "${LAUNCHER:=pipelines/accelerate/multi_node.yaml}"
: "${GPUS_PER_NODE:=8}" "${JUDGE_PORT:=8011}" "${ROLLOUT_PORT:=8000}" "${TRAINER_PORT:=29500}"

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

# Slurm sends SIGTERM to every step itself. Stay, so that the trainers have time to save.
trap 'wait; exit 143' TERM
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT

on_one_node=(srun --nodes=1 --ntasks=1 --gpus-per-node="$GPUS_PER_NODE")

serve() {  # Starts a server on a node and waits for its URLs. Fails if the server ends first.
  local node=$1 urls=$2; shift 2
  "${on_one_node[@]}" --nodelist="$node" autorule serve "$@" --host "$node" --gpus "$gpus" \
    ${VLLM_PYTHON:+--python "$VLLM_PYTHON"} &
  local server=$!
  until autorule serve wait "$urls" --timeout 5 2>/dev/null; do kill -0 "$server"; done
}

train() {
  local rank launchers=()
  for rank in "${!trainer_nodes[@]}"; do
    "${on_one_node[@]}" --nodelist="${trainer_nodes[rank]}" accelerate launch --config_file "$LAUNCHER" \
      --num_machines "${#trainer_nodes[@]}" --num_processes "$processes" --machine_rank "$rank" \
      --main_process_ip "${trainer_nodes[0]}" --main_process_port "$TRAINER_PORT" \
      -m autorule "${job[@]}" "$@" &
    launchers+=($!)
  done
  for launcher in "${launchers[@]}"; do wait "$launcher"; done
}

serve "$judge_node" "$judge_urls" judge --config "$CONFIG" --port "$JUDGE_PORT" \
  --api-key-env JUDGE_KEY
autorule "${job[@]}" --dry-run --processes "$processes"
train --stop-after rm
# The rollout server starts from the SFT model, whose vocabulary may have grown.
serve "$rollout_node" "$rollout_url" rollouts --config "$CONFIG" --out "$OUT" --port "$ROLLOUT_PORT"
train
