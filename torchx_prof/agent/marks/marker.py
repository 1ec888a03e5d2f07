"""What all of a window's marks share: the way into the trace, and what an error does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torchx_prof.agent.backends.backend import Backend, End
from torchx_prof.agent.channel import Channel
from torchx_prof.agent.hooks import dynamo, signals

_Result = TypeVar("_Result")


class Marker:
    """Any thread may use it. It takes no lock, since the collector and signal handlers interrupt anywhere."""

    def __init__(self, backend: Backend, channel: Channel) -> None:
        self._backend = backend
        self._channel = channel
        # The training thread. None before the first step, and once nothing more is to be marked.
        self.thread: int | None = None
        self.stopped = False
        self._open: dict[object, End] = {}

    def begin(self, name: str, earlier_ns: int = 0) -> object:
        """Returns what `end` takes. The mark began `earlier_ns` ago."""
        mark = object()
        if self.thread is not None:
            self._open[mark] = self._backend.mark(name, earlier_ns)
        return mark

    def end(self, mark: object) -> None:
        """Does nothing for None, or for a mark that has ended."""
        if (end := self._open.pop(mark, None)) is not None:
            end()

    def safely(self, action: Callable[..., _Result], *args: Any) -> _Result | None:
        """Do our own work inside the program's call: unseen by torch.compile, and with no error of ours."""
        if self.thread is None:
            return None
        compiler = dynamo.swap_callback(None)
        try:
            return action(*args)
        except Exception as error:
            if signals.raised_by_handler(error):
                raise
            self.fail(error)
            return None
        finally:
            dynamo.swap_callback(compiler)

    def fail(self, error: Exception) -> None:
        if not self.stopped:
            self.stop()
            self._channel.note(
                "phases, source lines and gloo's calls are not marked in the rest of this window "
                f"({type(error).__name__}: {error})"
            )

    def stop(self) -> None:
        self.stopped, self.thread = True, None

    def end_all(self) -> None:
        for mark in reversed(list(self._open)):
            self.end(mark)


dynamo.never_compile(Marker.safely)
