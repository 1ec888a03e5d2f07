#!/bin/bash
# Run once on each node, as with -j 2x1. RANK and WORLD_SIZE then count nodes.
set -e
[ ! -d .venv ] || source .venv/bin/activate
accelerate launch --multi_gpu --num_machines "$WORLD_SIZE" --machine_rank "$RANK" \
  --num_processes $((2 * WORLD_SIZE)) --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" "$@"
