"""The real agent in this process, with a profiler that only writes down what it is asked."""

import contextlib
import signal
from unittest import mock

from torchx_prof import protocol
from torchx_prof.agent import agent, recorder
from torchx_prof.agent.backends.backend import Unavailable
from torchx_prof.agent.channel import Channel
from torchx_prof.agent.config import AgentConfig


class FakeProfiler:
    warm_up_steps = 1
    tied_to_thread = False

    def __init__(self, on_close=lambda window, steps: None):
        self.on_close = on_close
        self.closing = False
        self.obstacle = None  # why it cannot open a window
        self.broken = False
        self.is_open = False
        self.warmed_up, self.traces = [], {}
        self._marks, self._step = [], None

    def _work(self):
        if self.broken:
            raise RuntimeError("the profiler broke")

    def warm_up(self, window, in_first_step):
        self._work()
        self.warmed_up.append(window.id)

    def open(self, window):
        self._work()
        if self.obstacle:
            raise Unavailable(self.obstacle)
        assert not self.is_open and window not in self.traces
        self.is_open, self._marks = True, []

    def begin_step(self, step):
        self._work()
        self._step = step

    def end_step(self):
        self._work()
        self._marks.append(self._step)

    def close(self, window, cut):
        assert self.is_open
        self.is_open, self.traces[window] = False, self._marks
        self.on_close(window, self._marks)

    def summarize(self, steps):
        pass

    def secure(self, limit_s):
        pass

    def before_exit(self):
        pass

    def abandon(self):
        pass


class FakeGuard:
    """Leaves this process's signals alone."""

    def __init__(self, close_window, announce):
        self._announce = announce
        self.engaged = self.holding_exit = False

    def engage(self):
        self._set(True)

    def release(self):
        self._set(False)

    def postponing(self):
        return contextlib.nullcontext()

    def _set(self, engaged):
        if engaged != self.engaged:
            self.engaged = engaged
            self._announce([int(signal.SIGTERM)] if engaged else [])


def start_agent(scratch, clock, profiler, pid=1, **options):
    """Its events carry `pid`, as if it were in a process of its own."""

    class OwnChannel(Channel):
        def send(self, event):
            event.pid = pid
            super().send(event)

    with (
        mock.patch.object(recorder, "SignalGuard", FakeGuard),
        mock.patch.object(agent, "Channel", OwnChannel),
    ):
        config = AgentConfig(str(scratch), phases=False, watch=False, **options)
        started = agent.Agent(config, lambda: None, clock, lambda *_: profiler)
    started.begin()
    return started


def of_kind(events, kind: type[protocol.Event]):
    return [event for event in events if isinstance(event, kind)]
