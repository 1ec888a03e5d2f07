"""The end of an attempt: runs the worker that writes the report, and records the exit code."""

from __future__ import annotations

import contextlib
import shlex
import signal
import subprocess
import sys

from torchx_prof.host.processes import shielding
from torchx_prof.host.runtime import python_command
from torchx_prof.node import signals
from torchx_prof.rundir import outcome
from torchx_prof.rundir.folder import Attempt
from torchx_prof.rundir.held import HeldAttempt
from torchx_prof.terminal import printable

_REPORT_TIMEOUT_S = 600


def close_if_last(held: HeldAttempt, rank: int, world_size: int) -> None:
    if outcome.Barrier(held.find(), "ended", world_size).arrive(rank):
        log_report(held.find_by_name())
        failure = outcome.first_failure(held.find())
        outcome.record_end(held.find(), failure.exit_code if failure else 0)


def log_report(attempt: Attempt, also_to: str | None = None) -> None:
    """In a process of its own, so that neither its memory nor a fault in it is the job's."""
    try:
        text, problem = _run_report(attempt)
    except OSError as error:
        text, problem = b"", f"could not start ({error.strerror})"
    if problem:
        by_hand = f"torchx-prof report {shlex.quote(str(attempt.run.path))}"
        message = f"torchx-prof: the process that writes the report {problem}; run: {by_hand}\n"
        text += printable(message).encode(errors="replace")
    with contextlib.suppress(OSError):
        sys.stderr.buffer.write(text)
        sys.stderr.buffer.flush()
        if also_to:
            with open(also_to, "ab") as log:
                log.write(text)


def _run_report(attempt: Attempt) -> tuple[bytes, str | None]:
    command = python_command("workers.closing_report", str(attempt.run.path), str(attempt.number))
    with shielding(), subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        for _ in range(_REPORT_TIMEOUT_S):
            try:
                text = process.communicate(timeout=1)[0]
                return text, signals.ending(process.returncode) if process.returncode else None
            except subprocess.TimeoutExpired:
                # Wake it, in case a signal has stopped it: the whole allocation waits for it.
                process.send_signal(signal.SIGCONT)
        process.kill()
    return b"", f"took over {_REPORT_TIMEOUT_S} s"
