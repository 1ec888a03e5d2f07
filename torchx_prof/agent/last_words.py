"""Tells the supervisor with which exception or exit this process dies. It never raises."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from types import FrameType
from typing import TYPE_CHECKING

from torchx_prof.agent.config import AgentConfig, launched_as

if TYPE_CHECKING:
    from torchx_prof.agent.agent import Agent
    from torchx_prof.rundir.crash import Crash

# Wrappers such as `spawn` turn an exception into one `sys.exit` after another, within this time.
_SAME_EXIT_NS = 30 * 10**9


class LastWords:
    """Every Python of a job has one, so what it needs is imported only on use."""

    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._crash: Crash | None = None

    def exits(self, caller: FrameType | None) -> None:
        """With a code other than 0. Hydra, for one, does so while it handles the exception."""
        with contextlib.suppress(Exception):
            from torchx_prof.agent import crashes

            handled = sys.exc_info()[1]
            if isinstance(handled, Exception):
                self._crash = crashes.of_exception(handled, self._config.scratch)
            elif self._crash is None or time.time_ns() - self._crash.time_ns > _SAME_EXIT_NS:
                self._crash = crashes.of_exit(caller)

    def forget(self) -> None:
        self._crash = None

    def tell(self, agent: Agent | None) -> None:
        uncaught, crash, config = getattr(sys, "last_value", None), self._crash, self._config
        if uncaught is None and crash is None:
            return
        self._crash = None
        with contextlib.suppress(Exception):
            from torchx_prof import protocol
            from torchx_prof.agent import crashes
            from torchx_prof.agent.channel import Channel

            crash = crash if uncaught is None else crashes.of_exception(uncaught, config.scratch)
            assert crash is not None
            if crash.pid == os.getpid():
                identity = launched_as(config, trains=agent is not None)
                crash.rank = identity.rank if identity else None
                crash.step = agent.counter.step if agent else None
            (agent.channel if agent else Channel(config.scratch, config.rank)).send(protocol.Crashed(crash))
