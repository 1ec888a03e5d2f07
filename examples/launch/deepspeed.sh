#!/bin/bash
# Run once on each node, as with -j 2x1. RANK and WORLD_SIZE then count nodes.
# --no_ssh makes each node start its own ranks. Those that ssh or pdsh starts are out of the profiler's sight.
set -e
[ ! -d .venv ] || source .venv/bin/activate
hostfile=$(mktemp)
scontrol show hostnames | sed 's/$/ slots=2/' >"$hostfile"
deepspeed --no_ssh --hostfile "$hostfile" --node_rank "$RANK" \
  --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" --no_local_rank "$@"
