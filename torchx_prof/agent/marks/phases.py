"""Marks the phases of a step, by wrapping the calls that every framework goes through."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable
from threading import get_ident
from types import MethodType
from typing import Any

from torchx_prof.agent.hooks import dynamo
from torchx_prof.agent.hooks.patches import Patches
from torchx_prof.agent.marks.marker import Marker
from torchx_prof.agent.steps import updates
from torchx_prof.notation import PHASE_MARK

# Inner functions where there are some: the program may have imported the public one under any name.
_CALLS = {
    "data": (
        "torch.utils.data.dataloader:DataLoader.__iter__",
        "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__",
        "torchdata.stateful_dataloader.stateful_dataloader:StatefulDataLoader.__iter__",
        "torchdata.nodes.loader:Loader.__iter__",
        "torchdata.nodes.loader:LoaderIterator.next",
    ),
    "checkpoint": (
        "torch.serialization:_save",
        "torch.serialization:_legacy_save",
        "torch.distributed.checkpoint.state_dict_saver:_stateful_to_state_dict",
        "torch.distributed.checkpoint.state_dict_saver:_save_state_dict",
        "safetensors.torch:_flatten",
        "safetensors.torch:_flatten_as_ptr",
        "safetensors.torch:serialize",
        "safetensors.torch:serialize_file",
        "accelerate.accelerator:Accelerator.save_state",
        "transformers.modeling_utils:PreTrainedModel.save_pretrained",
        "transformers.trainer:Trainer._save_checkpoint",
        "lightning.pytorch.trainer.trainer:Trainer.save_checkpoint",
        "pytorch_lightning.trainer.trainer:Trainer.save_checkpoint",
        "lightning.fabric.fabric:Fabric.save",
        "deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint",
    ),
}
_CHECKPOINT_FUNCTIONS = (
    "torch.distributed.checkpoint.state_dict_saver:async_save",
    "megatron.training.checkpointing:save_checkpoint",
)
# Lightning runs the whole training step inside the optimizer's call.
_CLOSURES = (
    "lightning.pytorch.loops.optimization.automatic:Closure.__call__",
    "pytorch_lightning.loops.optimization.automatic:Closure.__call__",
)
_FULL_COLLECTION = 2


class Phases:
    """`before_pause` is called on the training thread as a full garbage collection begins."""

    def __init__(self, marker: Marker, patches: Patches, before_pause: Callable[[], None]) -> None:
        self._marker = marker
        self._patches = patches
        self._before_pause = before_pause
        # The training thread's innermost phase, leaving aside `gc` and `compile`, and its mark.
        self._phase: str | None = None
        self._mark: object = None
        # A module that is called in a forward, a backward or a data set is part of that phase.
        self.awaits_forward = True
        self._collection: object = None
        self._compilation: object = None
        self._unwatch: Callable[[], None] = lambda: None

    def install(self) -> None:
        add = self._patches.add
        for phase, targets in _CALLS.items():
            for target in targets:
                add(target, functools.partial(self.wrap, phase))
        for target in _CHECKPOINT_FUNCTIONS:
            add(target, functools.partial(self.wrap, "checkpoint"), aliases=True)
        for target in _CLOSURES:
            add(target, functools.partial(self.wrap, None))
        add("torch.nn.modules.module:Module.__call__", lambda call: _ModuleCall(self, call))
        add("torch.autograd.variable:Variable._execution_engine", lambda engine: _Engine(self, engine))
        updates.wrap_update = functools.partial(self._plain_wrap, "optimizer")
        gc.callbacks.append(self._on_collection)
        self._unwatch = dynamo.watch_compiles(self._compile_begins, self._compile_ends)

    def remove(self) -> None:
        self.awaits_forward = False
        updates.wrap_update = None
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_collection)
        self._unwatch()

    def wrap(self, phase: str | None, function: Any) -> Any:
        """`function`, with its calls marked as `phase`. None interrupts the phase around them."""
        return functools.wraps(function)(self._plain_wrap(phase, function))

    def _plain_wrap(self, phase: str | None, function: Any) -> Any:
        marker = self._marker

        def in_phase(*args: Any, **kwargs: Any) -> Any:
            if dynamo.tracing() or marker.thread != get_ident() or self._phase == phase:
                return function(*args, **kwargs)
            outer = self._phase, self._mark
            try:
                marker.safely(self._enter, phase)
                return function(*args, **kwargs)
            finally:
                marker.safely(self._leave, phase, *outer)

        dynamo.never_compile(in_phase)
        return in_phase

    def _enter(self, phase: str | None) -> None:
        if phase is None:
            self._marker.end(self._mark)
        self._set(phase, phase and self._marker.begin(PHASE_MARK + phase))

    def _leave(self, phase: str | None, outer: str | None, outer_mark: object) -> None:
        self._marker.end(self._mark)
        if phase is None:
            self._enter(outer)
        else:
            self._set(outer, outer_mark)

    def _set(self, phase: str | None, mark: object) -> None:
        self._phase, self._mark = phase, mark
        self.awaits_forward = phase is None or phase == "optimizer"

    def _on_collection(self, event: str, details: dict[str, int]) -> None:
        # On any thread: a collection holds the GIL, and so stops the training thread too.
        self._marker.safely(self._mark_collection, event == "start", details["generation"])

    def _mark_collection(self, begins: bool, generation: int) -> None:
        self._marker.end(self._collection)
        if begins:
            if generation == _FULL_COLLECTION and self._marker.thread == get_ident():
                self._before_pause()
            self._collection = self._marker.begin(f"{PHASE_MARK}gc")

    def _compile_begins(self) -> None:
        # Code that is compiled with our wrappers in it would be compiled again without them.
        self._patches.lift()
        self._compilation = self._marker.safely(self._marker.begin, f"{PHASE_MARK}compile")

    def _compile_ends(self) -> None:
        self._marker.safely(self._marker.end, self._compilation)
        self._patches.apply()


class _ModuleCall:
    """Stands in for `Module.__call__`. A global forward hook would make compiled code fail its guards.

    Only the outermost call gets the wrapper. The guards look the function up on the class, and get torch's.
    """

    def __init__(self, phases: Phases, call: Any) -> None:
        self._phases = phases
        self._call = call
        self._marked = phases.wrap("forward", call)

    def __get__(self, module: Any, kind: Any = None) -> Any:
        if module is None:
            return self._call
        return MethodType(self._marked if self._phases.awaits_forward else self._call, module)


class _Engine:
    """Stands in for autograd's engine, which `backward`, `grad` and Megatron's pipeline all end in."""

    def __init__(self, phases: Phases, engine: Any) -> None:
        self._engine = engine
        self.run_backward = phases.wrap("backward", engine.run_backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


for _function in (Phases._plain_wrap, Phases._on_collection, _ModuleCall.__get__, _Engine.__getattr__):
    dynamo.never_compile(_function)
