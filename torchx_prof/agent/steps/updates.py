"""Finds the calls that update a model, in torch and in the frameworks that drive its optimizers.

These are wrappers, not torch's global optimizer hooks. The hooks run inside the optimizer's own profiler
range, which a window would cut in two, miss a step that a loss scaler skips, and are traced by torch.compile.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

from torchx_prof.agent.hooks import dynamo
from torchx_prof.agent.hooks.imports import after_import

# Each makes one update however many optimizer calls it takes, or none on an overflow.
_FRAMEWORK_UPDATES = {
    "deepspeed.runtime.engine": ["DeepSpeedEngine._take_model_step"],
    "megatron.core.optimizer.optimizer": [
        "ChainedOptimizer.step",
        "MixedPrecisionOptimizer.step",
        "FP32Optimizer.step",
    ],
}
# These may step an optimizer just to make it allocate its state, which is no update.
_FRAMEWORK_CONSTRUCTORS = {"deepspeed.runtime.engine": ["DeepSpeedEngine.__init__"]}
_NOT_UPDATES = {"torch.distributed.checkpoint.state_dict": ["_init_optim_state"]}

# While a window is open, this wraps each update in its phase.
wrap_update: Callable[[Any], Any] | None = None


class Listener(Protocol):
    def built(self, optimizer: Any) -> None: ...
    def updated(self, optimizer: Any) -> None: ...
    def framework_built(self, engine: Any) -> None: ...
    def framework_updated(self, engine: Any) -> None: ...
    def nested(self, optimizer: Any) -> None: ...


class UpdateWatcher:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        # The subjects of the calls that have begun and not returned.
        self._calls: list[Any] = []
        self._wrappers: set[Any] = set()

    def install(self, torch: Any) -> None:
        self._watch_construction(torch.optim.Optimizer)
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        scaler.step = self._wrap(scaler.step, self._listener.updated, position=1)
        for table, report in (
            (_FRAMEWORK_UPDATES, self._listener.framework_updated),
            (_FRAMEWORK_CONSTRUCTORS, self._listener.framework_built),
            (_NOT_UPDATES, None),
        ):
            for module, names in table.items():
                after_import(module, functools.partial(self._wrap_names, names, report))

    def _watch_construction(self, base: Any) -> None:
        # torch calls this for every optimizer that is built, copied or unpickled.
        original = base._patch_step_function

        @functools.wraps(original)
        def patch_step_function(optimizer: Any) -> None:
            original(optimizer)
            if dynamo.tracing():
                return
            compiler = dynamo.swap_callback(None)
            try:
                kind = type(optimizer)
                if kind.step not in self._wrappers:
                    kind.step = self._wrap(kind.step, self._listener.updated)
                self._listener.built(optimizer)
            finally:
                dynamo.swap_callback(compiler)

        dynamo.never_compile(patch_step_function)
        base._patch_step_function = patch_step_function

    def _wrap_names(self, names: list[str], report: Callable[[Any], None] | None, module: Any) -> None:
        for name in names:
            owner_name, _, attribute = name.rpartition(".")
            owner = getattr(module, owner_name, None) if owner_name else module
            if hasattr(owner, attribute):
                setattr(owner, attribute, self._wrap(getattr(owner, attribute), report))

    def _wrap(self, function: Any, report: Callable[[Any], None] | None, position: int = 0) -> Any:
        """Pass the argument at `position` to `report` after each call that is not inside another."""
        calls, nested = self._calls, self._listener.nested
        is_update = report in (self._listener.updated, self._listener.framework_updated)

        @functools.wraps(function)
        def update(*args: Any, **kwargs: Any) -> Any:
            if dynamo.tracing():
                return function(*args, **kwargs)
            subject = args[position] if len(args) > position else kwargs.get("optimizer")
            run = wrap(function) if (wrap := wrap_update) and is_update else function
            calls.append(subject)
            try:
                result = run(*args, **kwargs)
            finally:
                calls.pop()
            if report is not None:
                compiler = dynamo.swap_callback(None)
                try:
                    if not calls:
                        report(subject)
                    elif calls[0] is not subject:
                        nested(subject)
                finally:
                    dynamo.swap_callback(compiler)
            return result

        dynamo.never_compile(update)
        self._wrappers.add(update)
        return update
