"""The end of an attempt: its exit code, the ranks that could not speak for themselves, and the report."""

from __future__ import annotations

import contextlib
import shlex
import signal
import subprocess
import sys

from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.node import signals
from torchx_prof.node.processes import shielding
from torchx_prof.node.runtime import python_command
from torchx_prof.rundir import outcome
from torchx_prof.rundir.folder import Attempt, RunDir
from torchx_prof.rundir.held import HeldAttempt, run_key
from torchx_prof.terminal import printable

_REPORT_TIMEOUT_S = 600


def close_if_last(held: HeldAttempt, rank: int, world_size: int) -> None:
    if outcome.Barrier(held.find(), "ended", world_size).arrive(rank):
        log_report(held.find())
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
    command = python_command("node.closing", str(attempt.run.path), str(attempt.number))
    with shielding(), subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        for _ in range(_REPORT_TIMEOUT_S):
            try:
                text = process.communicate(timeout=1)[0]
                return text, signals.ending(process.returncode) if process.returncode else None
            except subprocess.TimeoutExpired:
                # If a signal has stopped it, it holds the whole allocation.
                process.send_signal(signal.SIGCONT)
        process.kill()
    return b"", f"took over {_REPORT_TIMEOUT_S} s"


def main(run_dir: str, attempt: str) -> int:
    run = RunDir(run_dir)
    key = run_key(run)
    by_hand = f"torchx-prof report {shlex.quote(run_dir)}"
    try:
        if all(status.status == "not_profiled" for status in run.attempt(int(attempt)).statuses()):
            text = "torchx-prof: no rank was profiled"
        else:
            from torchx_prof.report.load import load_report

            report = load_report(run.path, attempt=int(attempt))
            text = f"{str(report).rstrip()}\n\ntorchx-prof: to see it again: {by_hand}"
            if run_key(run) != key:
                raise RunFailed(f"{run_dir} was moved or deleted meanwhile")
            report.write_html(run.html_report)
            text += f"\ntorchx-prof: as a page: {run.html_report}"
    except ImportError as error:
        text = f"torchx-prof: {error.name} is not installed here; for the report, run: {by_hand}"
    except (BadInput, RunFailed, OSError) as error:
        text = f"torchx-prof: there is no report: {error}"
    sys.stdout.buffer.write(printable(text).encode(errors="replace") + b"\n")
    return 0
