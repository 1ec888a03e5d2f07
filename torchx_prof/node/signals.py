"""The signals that reach the supervisor, and what they mean."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time

from torchx_prof.host.processes import PASSED_ON

TIME_WARNING = signal.SIGURG
# Where no Slurm ends a failed rank's peers, it tells them with this. Like URG, it is ignored by default.
PEER_FAILED = signal.SIGWINCH
OURS = (TIME_WARNING, PEER_FAILED)
ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
TIME_LIMIT = "the job reached its time limit"


class Signals:
    def __init__(self) -> None:
        self._fd, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in (*PASSED_ON, *OURS, signal.SIGCHLD):
            # Under nohup it stays ignored, so that the program never gets it.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)

    def wait(self, others: list[int], limit_s: float) -> None:
        """Until a signal comes, one of the other descriptors can be read, or the time is up."""
        select.select([self._fd, *others], [], [], limit_s)

    def received(self) -> list[int]:
        with contextlib.suppress(BlockingIOError):
            return [number for number in os.read(self._fd, 4096) if number != signal.SIGCHLD]
        return []


def name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def ending(returncode: int) -> str:
    return f"was killed by {name(-returncode)}" if returncode < 0 else f"exited with code {returncode}"


def meaning(number: int, warned_of_time: bool) -> str:
    if number == signal.SIGINT:
        return "the job was interrupted (SIGINT)"
    if number != signal.SIGTERM:
        return f"the job got {name(number)}"
    # Slurm sets the variable from 23.02 on.
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    if warned_of_time or (end.isdigit() and 0 <= time.time() - int(end) < 120):
        return TIME_LIMIT
    return "the job was cancelled, preempted or requeued (SIGTERM)"
