"""`torchx-prof stacks`: every rank's Python stack now, with equal stacks grouped."""

from __future__ import annotations

import argparse
import json

from torchx_prof.cli.reading_flags import collector_paused
from torchx_prof.launch.job import Job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN", help="the run folder")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument(
        "--full", action="store_true", help="show every stack, frame, thread and child process"
    )


def run(args: argparse.Namespace) -> int:
    with collector_paused():
        stacks = Job(args.run_dir).stacks()
    print(json.dumps(stacks.to_json()) if args.json else stacks.as_text(args.full))
    return 0
