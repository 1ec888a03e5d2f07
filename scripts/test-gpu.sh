#!/bin/bash
# The acceptance run for one GPU. It needs no Slurm, and with WHEELS no network. It changes no environment.
#
# PYTHON  one that has torch (python3)
# WHEELS  a folder of wheels for the packages that it lacks, as `make wheels` fills it (unset: pip's index)
set -euo pipefail
wheels=${WHEELS:+$(realpath "$WHEELS")}
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

why_not='
try:
    import torch
except ImportError:
    print("this Python has no torch; name one that has, as PYTHON=...")
else:
    print("" if torch.cuda.is_available() else f"torch {torch.__version__} finds no GPU")'
if [[ " $* " != *" --no-cuda "* ]]; then
  reason=$("$python" -c "$why_not")
  [ -z "$reason" ] || { echo "test-gpu is skipped: $reason"; exit 0; }
fi

lacking='
import configparser, importlib.metadata as metadata, re, sys
setup = configparser.ConfigParser()
setup.read("setup.cfg")
for line in [*setup["options"]["install_requires"].strip().splitlines(), "nvtx"]:
    try:
        metadata.version(re.match(r"[\w-]+", line)[0])
    except metadata.PackageNotFoundError:
        if "tomli" not in line or sys.version_info < (3, 11):
            print(line)'
site=$PWD/.tools/gpu-site-$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
export PYTHONPATH=$PWD:$site${PYTHONPATH:+:$PYTHONPATH}
mapfile -t needed < <("$python" -c "$lacking")
if ((${#needed[@]})); then
  "$python" -m pip install --quiet --disable-pip-version-check --target "$site" \
    ${wheels:+--no-index --find-links "$wheels"} "${needed[@]}"
fi
exec "$python" tests/gpu/acceptance.py "$@"
