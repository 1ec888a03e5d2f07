"""Marks the phases of a step, by wrapping the calls that every framework goes through."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections.abc import Callable
from threading import get_ident
from types import MethodType
from typing import Any

from torchx_prof.agent.hooks import dynamo, phase_calls, signals
from torchx_prof.agent.hooks.patches import Patches
from torchx_prof.agent.marks.marker import Marker
from torchx_prof.agent.steps import updates
from torchx_prof.notation import PHASE_MARK, PHASES

# Lightning runs the whole training step inside the optimizer's call.
_CLOSURES = (
    "lightning.pytorch.loops.optimization.automatic:Closure.__call__",
    "pytorch_lightning.loops.optimization.automatic:Closure.__call__",
)
_FULL_COLLECTION = 2
_MARKS = {phase: PHASE_MARK + phase for phase in PHASES}


class Phases:
    """`before_pause` is called on the training thread as a full garbage collection begins."""

    def __init__(self, marker: Marker, patches: Patches, before_pause: Callable[[], None]) -> None:
        self._marker = marker
        self._patches = patches
        self._before_pause = before_pause
        # The training thread's innermost phase, leaving aside `gc` and `compile`, and its mark.
        self._phase: str | None = None
        self._mark: object = None
        self._module_call: _ModuleCall | None = None
        self._collection: object = None
        self._compilation: object = None
        self._graphs: set[type] = set()
        self._unwatch: Callable[[], None] = lambda: None

    def install(self) -> None:
        add = self._patches.add
        phase_calls.wrap_all(self._patches, self.wrap)
        for target in _CLOSURES:
            add(target, functools.partial(self.wrap, None))
        add("torch.nn.modules.module:Module.__call__", self._stand_in_for_call)
        add("torch.autograd.variable:Variable._execution_engine", lambda engine: _Engine(self, engine))
        self._wrap_compiled_forwards()
        updates.wrap_update = functools.partial(self._plain_wrap, "optimizer")
        gc.callbacks.append(self._on_collection)
        self._unwatch = dynamo.watch_compiles(self._compile_begins, self._compile_ends)

    def remove(self) -> None:
        updates.wrap_update = None
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_collection)
        self._unwatch()
        self._graphs.clear()

    def wrap(self, phase: str | None, function: Any) -> Any:
        """`function`, with its calls marked as `phase`. None interrupts the phase around them."""
        dynamo.never_compile(wrapper := self._plain_wrap(phase, function))
        return functools.wraps(function)(wrapper)

    def _stand_in_for_call(self, call: Any) -> _ModuleCall:
        self._module_call = _ModuleCall(call, self.wrap("forward", call))
        return self._module_call

    def _wrap_compiled_forwards(self) -> None:
        """A compiled function calls no module. Each of its graphs that has a backward is one of these."""
        if "torch._dynamo" not in sys.modules:
            return
        for graph in sys.modules["torch"].autograd.Function.__subclasses__():
            if (
                graph.__name__ == "CompiledFunction"
                and "forward" in vars(graph)
                and graph not in self._graphs
            ):
                self._graphs.add(graph)
                self._patches.replace(graph, "forward", staticmethod(self.wrap("forward", graph.forward)))

    def _plain_wrap(self, phase: str | None, function: Any) -> Any:
        marker = self._marker

        def in_phase(*args: Any, **kwargs: Any) -> Any:
            if dynamo.tracing() or marker.thread != get_ident():
                return function(*args, **kwargs)
            if self._phase is not None and self._is_part_of_outer(phase, args):
                return function(*args, **kwargs)
            outer, outer_mark = self._phase, self._mark
            try:
                marker.safely(self._switch, phase, None, phase is None)
                return function(*args, **kwargs)
            finally:
                marker.safely(self._switch, outer, None if phase is None else outer_mark, True)

        return in_phase

    def _is_part_of_outer(self, phase: str | None, args: tuple[Any, ...]) -> bool:
        if phase != "forward":
            return phase == self._phase
        if self._phase == "optimizer":
            # A closure calls the model, and a compiled update may call its own graph.
            return isinstance(args[0], sys.modules["torch"].fx.GraphModule)
        # A module that a forward, a backward or a data set calls is part of that phase.
        return True

    def _switch(self, phase: str | None, mark: object, ends: bool) -> None:
        """Go to `phase`, under a new mark unless one is given. `ends` says whether the present one is over.

        It is one function because it runs cold, at microseconds for each call that it makes.
        """
        if ends:
            self._marker.end(self._mark)
        self._phase, self._mark = phase, mark or (phase and self._marker.begin(_MARKS[phase]))
        if (call := self._module_call) is not None:
            call.current = call.marked if phase is None or phase == "optimizer" else call.original

    def _on_collection(self, event: str, details: dict[str, int]) -> None:
        # On any thread: a collection holds the GIL, and so stops the training thread too.
        self._marker.safely(self._mark_collection, event == "start", details["generation"])

    def _mark_collection(self, begins: bool, generation: int) -> None:
        self._marker.end(self._collection)
        if begins:
            if generation == _FULL_COLLECTION and self._marker.thread == get_ident():
                self._before_pause()
            self._collection = self._marker.begin(_MARKS["gc"])

    def _compile_begins(self) -> None:
        # Code that is compiled with our wrappers in it would be compiled again without them.
        self._patches.lift()
        self._compilation = self._marker.safely(self._marker.begin, _MARKS["compile"])

    def _compile_ends(self) -> None:
        self._marker.safely(self._marker.end, self._compilation)
        self._patches.apply()
        self._marker.safely(self._wrap_compiled_forwards)


class _ModuleCall:
    """Stands in for `Module.__call__`. A global forward hook would make compiled code fail its guards.

    Only the outermost call gets the wrapper. The guards look the function up on the class, and get torch's.
    """

    def __init__(self, original: Any, marked: Any) -> None:
        self.original = original
        self.current = self.marked = marked

    def __get__(self, module: Any, kind: Any = None) -> Any:
        return self.original if module is None else MethodType(self.current, module)


class _Engine:
    """Stands in for autograd's engine, which `backward`, `grad` and Megatron's pipeline all end in."""

    def __init__(self, phases: Phases, engine: Any) -> None:
        self._engine = engine
        self.run_backward = phases.wrap("backward", engine.run_backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


signals.discarding.add(Phases._on_collection.__code__)
# The program's calls reach these directly, perhaps from a function that is being compiled.
for _function in (
    Phases._plain_wrap,
    Phases._is_part_of_outer,
    Phases._on_collection,
    _ModuleCall.__get__,
    _Engine.__getattr__,
):
    dynamo.never_compile(_function)
