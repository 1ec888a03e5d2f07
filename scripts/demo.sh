#!/bin/bash
# Profile the example on this machine: under nsys where it can be had, else with torch.profiler.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH

# Only the trial profile counts: the demo needs neither Slurm nor a GPU.
nsys_works() {
  [[ $(torchx-prof doctor --json --gpu_metrics off) =~ \"window\",\ \"result\":\ \"(ok|warning) ]]
}

backend=nsys
if ! nsys_works && ! { scripts/get-nsys.sh && nsys_works; }; then
  echo "nsys does not work here (see: .venv/bin/torchx-prof doctor), so the demo uses --backend torch" >&2
  backend=torch
fi

gpus=$(python -c 'import torch; print(2 * (torch.cuda.device_count() >= 2))')
out=prof-runs/demo-$(date +%Y%m%d-%H%M%S)
LOGLEVEL=WARNING torchx run -s local_cwd prof.component -j 1x2 --gpu "$gpus" --script examples/train.py \
  --backend "$backend" --steps 10:18 --layers '^\d+$' --out "$out" -- --width 256
echo
torchx-prof status "$out"
echo
echo "The result is in $out. Open $out/report.html, or run: .venv/bin/torchx-prof report $out"
