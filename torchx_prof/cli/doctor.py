"""`torchx-prof doctor`: what works on this machine, and the fix for what does not."""

from __future__ import annotations

import argparse
import json

from torchx_prof.cli.doctor_checks import run_checks
from torchx_prof.cli.option_flags import add_option_flags, profile_from
from torchx_prof.host.network import host_name
from torchx_prof.terminal import printable

_OPTIONS = ("backend", "gpu_metrics", "trace", "nsys", "nsys_args", "out", "scratch", "config")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the checks as one line of JSON")
    add_option_flags(parser, _OPTIONS)


def run(args: argparse.Namespace) -> int:
    checks = list(run_checks(profile_from(args)))
    if args.json:
        print(json.dumps({"format": 1, "host": host_name(), "checks": [check._asdict() for check in checks]}))
    else:
        # In one piece, since srun mixes the lines of its nodes.
        lines = [f"on {host_name()}:"]
        for check in checks:
            lines.append(f"  {check.result:<8} {check.name:<9} {check.text}")
            lines += [f"{'fix:':>20} {check.fix}"] if check.fix else []
        print(printable("\n".join(lines)))
    return int(any(check.result == "failed" for check in checks))
