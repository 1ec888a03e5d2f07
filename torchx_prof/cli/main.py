"""Picks the subcommand, and turns the two error classes into exit codes."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from torchx_prof import __version__
from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.terminal import say

# Each is a module here with add_arguments(parser) and run(args) -> exit code. Only the chosen one is loaded.
COMMANDS = {
    "report": "say why a job is slow, hangs or died, from its run folder, traces or Flight Recorder dumps",
    "diff": "compare two runs",
    "runs": "list the runs in a folder, each with its commit, state, step time and verdict",
    "timeline": "put all ranks on one clock, for Perfetto",
    "status": "show each rank's state, while the job runs and after",
    "capture": "record the next steps of a running job, and report on them",
    "stacks": "show every rank's Python stack now, with equal stacks grouped",
    "doctor": "check what works on this machine",
    "config": "show each resolved option and its source",
    "exec": "profile one rank of a hand-written srun or torchrun line",
}


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchx-prof", description="Profile distributed PyTorch training.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(f"torchx_prof.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parser(words[0] if words else None).parse_args(words)
    try:
        code: int = args.run(args)
        sys.stdout.flush()
    except (BadInput, RunFailed) as error:
        say(f"error: {error}")
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, `head` for one, has had enough. Keep Python's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        say(f"error: {error}")
        return 1
    return code
