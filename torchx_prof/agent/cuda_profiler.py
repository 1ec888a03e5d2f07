"""Intercepts the program's own calls of cudaProfilerStart and cudaProfilerStop under nsys."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchx_prof.agent.agent import Agent


def install(torch: Any, current_agent: Callable[[], Agent | None]) -> None:
    real_cudart = torch.cuda.cudart

    @functools.wraps(real_cudart)
    def cudart() -> Any:
        runtime = real_cudart()
        return None if runtime is None else _Runtime(runtime, current_agent)

    torch.cuda.cudart = torch.cuda.profiler.cudart = cudart


class _Runtime:
    def __init__(self, real: Any, current_agent: Callable[[], Agent | None]) -> None:
        self._real = real
        self._current_agent = current_agent

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def cudaProfilerStart(self) -> Any:
        agent = self._current_agent()
        if agent is not None and agent.config.steps != "api":
            return self._ignore(agent)
        result = self._real.cudaProfilerStart()
        if agent is not None:
            agent.begin()
            agent.recorder.program_started_capture()
        return result

    def cudaProfilerStop(self) -> Any:
        if (agent := self._current_agent()) is not None:
            if agent.config.steps != "api":
                return self._ignore(agent)
            agent.recorder.program_stops_capture()
        return self._real.cudaProfilerStop()

    def _ignore(self, agent: Agent) -> Any:
        agent.channel.note(
            f"the program's cudaProfilerStart and Stop are ignored in favour of steps={agent.config.steps}; "
            "use steps=api to let the program choose the window, or turn its profiling option off"
        )
        return self._real.cudaError.success
