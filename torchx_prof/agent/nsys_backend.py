"""Drives the nsys that this process runs under, through NVTX."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import subprocess
import threading

from torchx_prof.agent import gpu
from torchx_prof.agent.backend import End
from torchx_prof.agent.channel import Channel
from torchx_prof.agent.nvtx import Nvtx
from torchx_prof.agent.peers import Peers
from torchx_prof.agent.protocol import CAPTURE_DOMAIN, CAPTURE_RANGE, INJECTION_VARIABLE, AgentConfig
from torchx_prof.agent.signals import GUARDED

# Long enough for nsys to fetch the events. It goes on writing after the process has died.
_STOP_WAIT_S = 5.0


class NsysBackend:
    warm_up_steps = 0
    tied_to_thread = False

    def __init__(self, config: AgentConfig, channel: Channel) -> None:
        self._nvtx = Nvtx()
        self._has_capture_range = config.steps not in ("all", "api")
        self._whole_run = config.steps == "all"
        self._program_opens = config.steps == "api"
        self._peers = Peers(config.scratch, channel) if config.launcher and self._has_capture_range else None
        self._capture: tuple[int, int] | None = None
        self._step: int | None = None
        self._pushed: dict[object, int] = {}

    def warm_up(self) -> None:
        """nsys has been attached since the process started."""

    def open(self, window: int) -> None:
        if not self._has_capture_range:
            return
        # Kernels of the step before would otherwise run inside the window.
        gpu.drain(patient=True)
        if self._peers is None:
            self._start_capture()
        else:
            self._peers.enter(window, self._start_capture)

    def begin_step(self, step: int) -> None:
        # Not push and pop: a step ends inside whatever ranges the program has pushed around its optimizer.
        self._step = self._nvtx.start(b"step %d" % step)

    def end_step(self) -> None:
        if self._step is not None:
            self._nvtx.end(self._step)
            self._step = None

    def nested_range(self, name: str) -> End:
        self._nvtx.push(name.encode(errors="replace"))
        token = object()
        self._pushed[token] = threading.get_ident()
        return functools.partial(self._pop, token)

    def free_range(self, name: str) -> End:
        return functools.partial(self._nvtx.end, self._nvtx.start(name.encode(errors="replace")))

    def close(self, window: int, cut: bool) -> None:
        # A step that did not finish gets no end, so that no reader takes it for a whole one.
        self._step = None
        # A range around the optimizer's call is still open, and would be lost.
        for token, thread in list(self._pushed.items()):
            if thread == threading.get_ident() and not cut:
                self._pop(token)
        gpu.drain(patient=not cut)
        if cut and self._program_opens:
            gpu.stop_profiler()
        if self._peers is None:
            self._end_capture()
        else:
            self._peers.leave(window, self._end_capture, hurry=cut)

    def summarize(self, steps: range) -> None:
        """nsys's report is read outside this process."""

    def secure(self) -> None:
        # With no capture range to end, nsys collects a process's events only in its exit handler.
        if self._whole_run:
            _stop_session()

    def abandon(self) -> None:
        self._end_capture()
        if self._peers is not None:
            self._peers.resign()

    def _pop(self, token: object) -> None:
        if self._pushed.pop(token, None) is not None:
            self._nvtx.pop()

    def _start_capture(self) -> None:
        self._capture = self._nvtx.start_registered(CAPTURE_RANGE, CAPTURE_DOMAIN)

    def _end_capture(self) -> None:
        capture, self._capture = self._capture, None
        if capture is not None:
            self._nvtx.end_registered(capture)


def _stop_session() -> None:
    nsys = os.path.join(os.path.dirname(os.environ[INJECTION_VARIABLE]), "nsys")
    env = {"TMPDIR": os.environ.get("NSYS_AGENT_TMP_DIR", "/tmp"), "HOME": os.environ.get("HOME", "/")}
    command = [nsys, "stop", f"--session={os.environ['NSYS_PROFILING_SESSION_ID']}"]
    quiet = subprocess.DEVNULL
    # It inherits the mask. Signalled, it would delete the capture, and srun sends TERM more than once.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, GUARDED)
    try:
        stopper = subprocess.Popen(
            command, env=env, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    with contextlib.suppress(subprocess.TimeoutExpired):
        stopper.wait(_STOP_WAIT_S)
