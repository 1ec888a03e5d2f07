"""`torchx-prof exec`: the supervisor, for a hand-written launch line."""

from __future__ import annotations

import argparse

from torchx_prof.cli.option_flags import add_option_flags, profile_from
from torchx_prof.errors import BadInput
from torchx_prof.node.entry.handwritten import run_rank
from torchx_prof.options.table import OPTIONS

# These shape a job that we submit.
_NOT_HERE = ("roles", "sbatch_args", "srun_args")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_option_flags(parser, (name for name in OPTIONS if name not in _NOT_HERE))
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="one rank's command")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0] or command[0].startswith("-"):
        raise BadInput(
            f"the command {command} has no program to run. Write: exec [options] -- python train.py"
        )
    return run_rank(command, profile_from(args))
