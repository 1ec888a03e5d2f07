"""Puts a plain message in place of the tracebacks that `torchx run -s slurm` lets through."""

from __future__ import annotations

import shlex
import subprocess
import sys
import traceback
from types import TracebackType

from torchx_prof.launch.enqueue import EXPLAINED_EXIT
from torchx_prof.terminal import say

_STATUS_CALL = ("torchx.schedulers.slurm_scheduler", "describe")


def explain_uncaught(enqueue: list[str], out: str) -> None:
    """Only under torchx's own command line: a program that calls torchx keeps its exceptions as they are."""
    if "torchx.cli.cmd_run" not in sys.modules:
        return
    show_traceback = sys.excepthook

    def explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if (
            isinstance(error, subprocess.CalledProcessError)
            and error.cmd is enqueue
            and error.returncode == EXPLAINED_EXIT
        ):
            return
        calls = {
            (frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_tb(trace)
        }
        if isinstance(error, Exception) and _STATUS_CALL in calls:
            say(f"torchx cannot read the job's status from this Slurm ({kind.__name__}: {error})")
            say(f"the job was submitted all the same; follow it with: torchx-prof status {shlex.quote(out)}")
        else:
            show_traceback(kind, error, trace)

    sys.excepthook = explain
