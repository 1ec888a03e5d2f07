"""The hooks on one layer. They put nothing into autograd's graph, so results stay the same to the bit."""

from __future__ import annotations

import collections
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any, Protocol

from torchx_prof.agent import autograd_graph, gpu
from torchx_prof.agent.backends.backend import Backend, End
from torchx_prof.agent.hooks import dynamo
from torchx_prof.agent.probes.layer_names import Layer
from torchx_prof.agent.probes.moments import MomentStore
from torchx_prof.rundir import tensor_stats


class ProbeSet(Protocol):
    """What the probes of one window share."""

    backend: Backend
    store: MomentStore | None
    step: int | None
    error: Exception | None

    def name_for(self, layer: Layer) -> str: ...


class _Hook:
    """Calls `action` where that is safe, and never lets it raise."""

    def __init__(self, probes: ProbeSet, action: Callable[..., None]) -> None:
        self._probes = probes
        self._action = action

    def __call__(self, *args: Any) -> None:
        if dynamo.tracing() or self._probes.step is None:
            return
        compiler = dynamo.swap_callback(None)
        try:
            if not gpu.capturing():
                self._action(*args)
        except Exception as error:
            self._probes.step, self._probes.error = None, error
        finally:
            dynamo.swap_callback(compiler)

    def __reduce__(self) -> tuple[Any, ...]:
        # A model that is copied or saved whole takes its hooks along. Logging at level 0 accepts any
        # arguments, does nothing, and loads where this package is not installed.
        return functools.partial, (logging.getLogger("torchx_prof").log, 0)


dynamo.never_compile(_Hook.__call__)


class Probe:
    def __init__(self, probes: ProbeSet, layer: Layer) -> None:
        self._probes = probes
        self._layer = layer
        self._name = ""
        self._weighed_at: int | None = None
        # For each thread, the calls that have begun: where their part of the graph begins, and their range.
        self._calls: dict[int, list[tuple[int, End]]] = collections.defaultdict(list)

    def attach(self) -> list[Any]:
        module = self._layer.module
        return [
            module.register_forward_pre_hook(_Hook(self._probes, self._before_forward)),
            module.register_forward_hook(_Hook(self._probes, self._after_forward), always_call=True),
        ]

    def _before_forward(self, module: Any, inputs: Any) -> None:
        probes = self._probes
        self._name = self._name or probes.name_for(self._layer)
        if probes.store is not None and self._weighed_at != probes.step:
            self._weighed_at = probes.step
            self._measure("weight", list(module.named_parameters()))
        end = probes.backend.nested_range(f"forward {self._name}")
        self._calls[threading.get_ident()].append((autograd_graph.position(), end))

    def _after_forward(self, module: Any, inputs: Any, output: Any) -> None:
        probes, calls = self._probes, self._calls[threading.get_ident()]
        if not calls:
            return
        since, end = calls.pop()
        end()
        outputs = autograd_graph.tensors_in(output)
        # Checkpointing runs the forward again inside the backward, with the same values.
        if not autograd_graph.in_backward():
            self._measure("activation", [("", tensor) for tensor in outputs])
        tracked = autograd_graph.tracked(outputs, since)
        if probes.store is not None:
            for tensor in tracked:
                tensor.register_hook(_Hook(probes, self._on_gradient))
        first_nodes, last_node = autograd_graph.ends(tracked, since)
        if last_node is not None:
            backward = _BackwardRange(probes, f"backward {self._name}")
            for node in first_nodes:
                node.register_prehook(_Hook(probes, backward.begin))
            last_node.register_hook(_Hook(probes, backward.end))

    def _on_gradient(self, gradient: Any) -> None:
        if gradient is not None:
            self._measure("gradient", [("", gradient)])

    def _measure(self, kind: str, tensors: list[tuple[str, Any]]) -> None:
        store, step = self._probes.store, self._probes.step
        if store is None or step is None or not tensors:
            return
        end = self._probes.backend.nested_range("tensor_stats")
        try:
            for parameter, tensor in tensors:
                store.add(tensor_stats.Key(step, self._name, kind, parameter), tensor)
        finally:
            end()


class _BackwardRange:
    def __init__(self, probes: ProbeSet, name: str) -> None:
        self._probes = probes
        self._name = name
        self._end: End | None = None

    def begin(self, *_: Any) -> None:
        if self._end is None:
            self._end = self._probes.backend.free_range(self._name)
            # The last node does not run where its gradient is not needed.
            autograd_graph.after_backward(_Hook(self._probes, self.end))

    def end(self, *_: Any) -> None:
        end, self._end = self._end, None
        if end is not None:
            end()
