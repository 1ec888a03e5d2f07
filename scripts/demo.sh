#!/bin/bash
# Profile a job with a planted fault on this machine: under nsys where it can be had, else with torch.profiler.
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
launch=(torchx run -s local_cwd prof.component -j 1x2 --gpu "$gpus" --script examples/classifier.py
  --backend "$backend" --steps 10:20 --out "$out" -- --fault slow)

echo "This job has two ranks, one planted fault and no annotations. It takes about 15 seconds."
echo
echo "\$ ${launch[*]}"
if ! log=$("${launch[@]}" 2>&1); then
  echo "$log" >&2
  exit 1
fi
echo "\$ torchx-prof report $out"
torchx-prof report "$out"
echo
echo "To take it step by step, read docs/my-job-is-slow.md."
echo
echo "Verdict: $(torchx-prof report "$out" | sed -n 1p)"
echo "Page: $PWD/$out/report.html"
