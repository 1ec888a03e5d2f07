"""Reads autograd's graph, to find the part that one module's forward has added."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torchx_prof.agent.live_objects import Same


def position() -> int:
    """Nodes are numbered as they are made, and the backward runs them in falling order."""
    return sys.modules["torch"].autograd._get_sequence_nr()


def in_backward() -> bool:
    return sys.modules["torch"]._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(callback)


def tensors_in(value: Any) -> list[Any]:
    """The tensors in what a module returns, each once."""
    if isinstance(value, sys.modules["torch"].Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if not isinstance(value, (list, tuple)):
        return []
    return list({Same(tensor): tensor for item in value for tensor in tensors_in(item)}.values())


def tracked(outputs: list[Any], since: int) -> list[Any]:
    """The tensors through which the gradients of `outputs` will pass."""
    found = []
    for tensor in outputs:
        base = tensor._base
        # An in-place operation on a view, later, would take the view's own node out of the graph.
        if base is not None and base.numel() == tensor.numel() and _is_new(base.grad_fn, since):
            tensor = base
        if tensor.grad_fn is not None:
            found.append(tensor)
    return found


def ends(outputs: list[Any], since: int) -> tuple[list[Any], Any]:
    """The nodes at which the backward may enter this part of the graph, and the one that runs last."""
    first = [tensor.grad_fn for tensor in outputs if _is_new(tensor.grad_fn, since)]
    seen, waiting = set(first), list(first)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node not in seen and _is_new(node, since):
                seen.add(node)
                waiting.append(node)
    return first, min(seen, key=lambda node: node._sequence_nr(), default=None)


def _is_new(node: Any, since: int) -> bool:
    # A parameter's node has the highest number that there is.
    return node is not None and since <= node._sequence_nr() < position()
