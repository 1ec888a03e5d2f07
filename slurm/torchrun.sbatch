#!/bin/bash
# One torchrun per node, and an nsys for each of its ranks. Usage: sbatch slurm/torchrun.sbatch train.py [ARGS...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --mem=16000

first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$((20000 + SLURM_JOB_ID % 9000))

srun --kill-on-bad-exit=1 --wait=0 --cpu-bind=none --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=2 \
  --rdzv-backend=c10d --rdzv-endpoint="$first_host:$port" --rdzv-id="$SLURM_JOB_ID" \
  --no-python torchx-prof exec --steps 10:15 -- python "$@"
