"""The end of an attempt: its exit code, the ranks that could not speak for themselves, and the report."""

from __future__ import annotations

import contextlib
import shlex
import subprocess
import sys

from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.node.processes import shielding
from torchx_prof.node.runtime import python_command
from torchx_prof.rundir import outcome
from torchx_prof.rundir.folder import Attempt, RunDir
from torchx_prof.terminal import printable, say

_REPORT_TIMEOUT_S = 600


def close_if_last(attempt: Attempt, rank: int, world_size: int) -> None:
    if outcome.Barrier(attempt, "ended", world_size).arrive(rank):
        log_report(attempt)
        failure = outcome.first_failure(attempt)
        outcome.record_end(attempt, failure.exit_code if failure else 0)


def log_report(attempt: Attempt, also_to: str | None = None) -> None:
    """In a process of its own, so that neither its memory nor a fault in it is the job's."""
    command = python_command("node.closing", str(attempt.run.path), str(attempt.number))
    try:
        with shielding():
            done = subprocess.run(command, stdout=subprocess.PIPE, timeout=_REPORT_TIMEOUT_S, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return say(f"the report is left to `torchx-prof report`: {error}")
    with contextlib.suppress(OSError):
        sys.stderr.buffer.write(done.stdout)
        sys.stderr.buffer.flush()
        if also_to:
            with open(also_to, "ab") as log:
                log.write(done.stdout)
    return None


def main(run_dir: str, attempt: str) -> int:
    run = RunDir(run_dir)
    by_hand = f"torchx-prof report {shlex.quote(run_dir)}"
    try:
        if all(status.status == "not_profiled" for status in run.attempt(int(attempt)).statuses()):
            text = "torchx-prof: no rank was profiled"
        else:
            from torchx_prof.report.load import load_report

            report = load_report(run.path, attempt=int(attempt))
            text = f"{str(report).rstrip()}\n\ntorchx-prof: to see it again: {by_hand}"
            report.write_html(run.html_report)
            text += f"\ntorchx-prof: as a page: {run.html_report}"
    except ImportError as error:
        text = f"torchx-prof: {error.name} is not installed here; for the report, run: {by_hand}"
    except (BadInput, RunFailed, OSError) as error:
        text = f"torchx-prof: there is no report: {error}"
    sys.stdout.buffer.write(printable(text).encode(errors="replace") + b"\n")
    return 0
