"""Puts the marks in place as a window opens, and takes every trace of them away as it closes."""

from __future__ import annotations

import threading
from collections.abc import Callable

from torchx_prof.agent.backends.backend import Backend
from torchx_prof.agent.channel import Channel
from torchx_prof.agent.hooks.patches import Patches
from torchx_prof.agent.marks.collectives import Collectives
from torchx_prof.agent.marks.marker import Marker
from torchx_prof.agent.marks.phases import Phases
from torchx_prof.agent.marks.samples import StackSampler

_EARLY_STEPS = 16


class WindowMarks:
    """No method raises: an error costs the marks, and leaves the window."""

    def __init__(self, backend: Backend, channel: Channel) -> None:
        self._marker = marker = Marker(backend, channel)
        self._patches = Patches(marker.fail)
        self._collectives = Collectives(marker, self._patches)
        self._sampler = StackSampler(marker)
        self._phases = Phases(marker, self._patches, self._sampler.sample_here)
        self._try(self._phases.install, self._collectives.install_if_needed, self._sampler.start)

    def begin_step(self) -> None:
        """Called by the thread that trains."""
        if not self._marker.stopped:
            self._sampler.steps += 1
            if self._marker.thread != threading.get_ident():
                self._marker.thread = threading.get_ident()
                self._try(self._sampler.follow_this_thread)
            # In steps of a few milliseconds even this look would count, so it gets rarer as they go on.
            if self._sampler.steps <= _EARLY_STEPS or not self._sampler.steps % _EARLY_STEPS:
                self._try(self._collectives.install_if_needed)

    def close(self) -> None:
        self._marker.stop()
        self._try(self._sampler.stop, self._collectives.stop, self._marker.end_all)
        self.disown()

    def disown(self) -> None:
        """Enough in a forked child, which has neither the threads nor the trace."""
        self._marker.stop()
        self._try(self._phases.remove, self._patches.remove, self._collectives.remove)

    def _try(self, *actions: Callable[[], None]) -> None:
        for action in actions:
            try:
                action()
            except Exception as error:
                self._marker.fail(error)
