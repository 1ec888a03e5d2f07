#!/bin/bash
# Run once on each node, as with -j 2x1. RANK and WORLD_SIZE then count nodes.
set -e
[ ! -d .venv ] || source .venv/bin/activate
torchrun --nnodes "$WORLD_SIZE" --node-rank "$RANK" --nproc-per-node 2 \
  --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@"
