"""Finds the program's modules, under the names that their model gives them."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchx_prof.agent import live_objects
from torchx_prof.agent.live_objects import Same

# What DDP, FSDP, DeepSpeed, Lightning, checkpointing and torch.compile put into names.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)
_OUTER_WRAPPERS = re.compile(r"^(module\.)+")


class Layer(NamedTuple):
    name: str
    module: Any
    model: int  # tells apart layers of different models that have the same name
    compiled: bool


def find_layers() -> list[Layer]:
    """Each named module once. Of a module and its wrappers, the innermost that runs as plain Python."""
    modules = [m for m in live_objects.instances(sys.modules["torch"].nn.Module) if "_modules" in vars(m)]
    children = {Same(child) for module in modules for child in module._modules.values()}
    # The largest first: a slice of a Sequential shares its layers with the model.
    models = sorted(
        (list(_walk(m, "", False)) for m in modules if Same(m) not in children), key=len, reverse=True
    )
    layers: dict[Same, Layer] = {}
    for number, model in enumerate(models):
        named: dict[str, Layer] = {}
        for path, module, compiled in model:
            name = _OUTER_WRAPPERS.sub("", _WRAPPERS.sub("", path)).rstrip(".")
            if name and (name not in named or not compiled):
                named[name] = Layer(name, module, number, compiled)
        for layer in named.values():
            layers.setdefault(Same(layer.module), layer)
    return list(layers.values())


def _walk(
    module: Any, path: str, compiled: bool, above: tuple[Same, ...] = ()
) -> Iterator[tuple[str, Any, bool]]:
    scripted = isinstance(module, sys.modules["torch"].jit.ScriptModule)
    compiled = compiled or scripted or vars(module).get("_compiled_call_impl") is not None
    yield path, module, compiled
    above = (*above, Same(module))
    for name, child in module._modules.items():
        if child is not None and Same(child) not in above:
            yield from _walk(child, f"{path}{name}.", compiled or name == "_orig_mod", above)
