#!/bin/bash
# One task per rank, each under its own nsys. Usage: sbatch slurm/srun.sbatch train.py [ARGS...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --mem=16000
# A warning before the time limit leaves time to save an open window.
#SBATCH --signal=URG@60

# exec sets RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and the rest of torchrun's variables where they are unset.
# --wait=0 keeps srun from killing ranks that are still saving.
# --cpu-bind=none lets a node's ranks share its CPUs, as they do under torchrun.
srun --kill-on-bad-exit=1 --wait=0 --cpu-bind=none --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  torchx-prof exec --steps 10:15 -- python "$@"
