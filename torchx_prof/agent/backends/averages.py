"""Logs the costliest operators of a torch window, while training goes on.

Another process works them out from the trace. `key_averages()` would hold the GIL for many seconds, and
raises on the names of code that has been freed.
"""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import threading
import time
from typing import BinaryIO

import torchx_prof
from torchx_prof.notation import STEP_SPAN, spell_span

_LIMIT_S = 600
_EXIT_WAIT_S = 60
# One window logs at a time, or it would take the other's temporary handler for the program's.
_logging = threading.Lock()
_BOOT = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from torchx_prof.agent.backends import operator_tables as m; m.main()"
)


class AveragesLog:
    def __init__(self) -> None:
        self._trace: BinaryIO | None = None
        self._threads: list[threading.Thread] = []

    def hold(self, path: str) -> None:
        """Keep this trace readable for the next `log`, whatever becomes of its name."""
        if self._trace is not None:
            self._trace.close()
        self._trace = open(path, "rb")  # noqa: SIM115

    def log(self, rank: int, steps: range) -> None:
        trace, self._trace = self._trace, None
        if trace is None:
            return
        span = f"steps {spell_span(steps, STEP_SPAN)}" if steps else "no whole step"
        thread = threading.Thread(target=_log_tables, args=(trace, f"rank {rank}, {span}"), daemon=True)
        try:
            thread.start()
            self._threads.append(thread)
        except RuntimeError:
            # Python is exiting and starts no thread, so there is no training to hold up.
            _log_tables(trace, f"rank {rank}, {span}", _EXIT_WAIT_S)

    def wait(self) -> None:
        deadline = time.monotonic() + _EXIT_WAIT_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))


def _log_tables(trace: BinaryIO, heading: str, limit_s: float = _LIMIT_S) -> None:
    command = [sys.executable, "-I", "-S", "-c", _BOOT, os.path.dirname(torchx_prof.__path__[0])]
    try:
        with trace:
            done = subprocess.run(command, stdin=trace, capture_output=True, timeout=limit_s, check=True)
        texts = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        texts = [f"the averages are left to `torchx-prof report` ({type(error).__name__})"]
    with _logging:
        _log(heading, texts)


def _log(heading: str, texts: list[str]) -> None:
    logger = logging.getLogger("torchx_prof")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    stand_in = logging.NullHandler() if _is_heard(logger) else logging.StreamHandler()
    logger.addHandler(stand_in)
    try:
        for text in texts:
            logger.info("torchx-prof: %s, %s", heading, text)
    finally:
        logger.removeHandler(stand_in)


def _is_heard(logger: logging.Logger | None) -> bool:
    while logger is not None:
        if any(h.level <= logging.INFO and not isinstance(h, logging.NullHandler) for h in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False
