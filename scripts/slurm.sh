#!/usr/bin/env bash
# sbatch scripts/slurm.sh data.root=/data/photos trainer.epochs=90
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# A requeued job keeps its id, so it finds its own checkpoint. All nodes must see this folder.
run_dir="${RUN_DIR:-outputs/slurm_$SLURM_JOB_ID}"
first_node="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"
started="$(mktemp)"
trap 'rm -f "$started"' EXIT

# Two jobs may share a node, so each has a port of its own.
port="${PORT:-$((20000 + SLURM_JOB_ID % 10000))}"

# In some versions of Slurm, srun does not inherit --cpus-per-task.
srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
  torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:$port" \
  train.py "run_dir=$run_dir" "$@"
exit_status=$?

# torchrun hides the ranks' exit status, so ask the summary. One from before this start says
# nothing about it, and would requeue a refused command for ever.
summary="$run_dir/summary.json"
if [[ "$summary" -nt "$started" ]] && grep -q '"status": "interrupted"' "$summary"; then
  scontrol requeue "$SLURM_JOB_ID"
else
  exit "$exit_status"
fi
