#!/bin/bash
# Fetch one version of nsys from conda-forge, where it comes inside Nsight Compute. torchx_prof finds it there.
set -euo pipefail

version=${1:-2026.1}
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/torchx-prof/nsys-$version

if ! compgen -G "$prefix/nsight-compute*/host/target-linux-*/nsys" >/dev/null; then
  conda=$(type -P micromamba mamba conda | head -n 1) || true
  if [ -z "$conda" ]; then
    echo "nsys $version was not fetched: install micromamba or conda, then run $0 $version" >&2
    exit 1
  fi
  echo "fetching nsys $version into $prefix" >&2
  # A fetch that was cut off leaves a prefix that conda will not fill again.
  rm -rf "$prefix"
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge --no-deps \
    "nsight-compute=$version" >&2
fi

# Without this, nsys's importer cannot turn a capture into a report.
"$(dirname "$0")/get-debs.sh" libdw1 || true
