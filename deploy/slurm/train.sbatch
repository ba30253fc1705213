#!/bin/bash
# Runs a command as the workers of one job, WORKERS_PER_NODE (2) on each node:
#   sbatch deploy/slurm/train.sbatch python client/examples/digits.py
#
# With SERVERS=n, the first n nodes run gradkv-server instead, for as long as the job lasts. If that
# leaves no node for the workers, they share all nodes with the servers.
#SBATCH --job-name=gradkv
#SBATCH --nodes=4
#SBATCH --exclusive
set -euo pipefail

fail() {
  echo "train.sbatch: $1" >&2
  exit 2
}

servers=${SERVERS:-0}
workers_per_node=${WORKERS_PER_NODE:-2}
[[ -v SLURM_JOB_NODELIST && $# -gt 0 ]] || fail "usage: sbatch train.sbatch COMMAND [ARGUMENT...]"
[[ $servers =~ ^(0|[1-9][0-9]*)$ && $workers_per_node =~ ^[1-9][0-9]*$ ]] ||
  fail "SERVERS and WORKERS_PER_NODE must be whole numbers, and the second 1 or more."

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
worker_nodes=("${nodes[@]:servers}")
((${#worker_nodes[@]})) || worker_nodes=("${nodes[@]}")

# In the environment, where other users cannot read it as they could a command line.
GRADKV_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export GRADKV_TOKEN

# This reaches the steps, and not this script. A server stops on TERM too, but Slurm logs an error.
# One task of an array has the array's own id, which would name all of its tasks.
job=$SLURM_JOB_ID
[[ -v SLURM_ARRAY_TASK_ID ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
((servers == 0)) || trap 'scancel --signal=INT "$job"; wait' EXIT
addresses=()
for ((i = 0; i < servers; i++)); do
  node=${nodes[i % ${#nodes[@]}]}
  exec {output}< <(srun --overlap --nodes=1 --ntasks=1 --nodelist="$node" --input=none \
    gradkv-server --listen 0.0.0.0:0)
  read -r -t 120 -u "$output" listening || fail "gradkv-server did not start on $node."
  addresses+=("$node:${listening##*:}")
done
GRADKV_SERVERS=$(IFS=, && echo "${addresses[*]}")
export GRADKV_SERVERS
echo "servers: ${GRADKV_SERVERS:-none}; workers: $workers_per_node on each of ${worker_nodes[*]}"

# Where the workers find each other.
export MASTER_ADDR=${worker_nodes[0]} MASTER_PORT=$((20000 + SLURM_JOB_ID % 9000))

srun --overlap --kill-on-bad-exit --nodes="${#worker_nodes[@]}" \
  --nodelist="$(IFS=, && echo "${worker_nodes[*]}")" \
  --ntasks=$((${#worker_nodes[@]} * workers_per_node)) --ntasks-per-node="$workers_per_node" "$@"
