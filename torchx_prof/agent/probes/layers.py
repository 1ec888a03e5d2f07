"""Layer probes: ranges and statistics for the modules that `layers` matches, while a window is open."""

from __future__ import annotations

import collections
import os
import re
from typing import Any

from torchx_prof import protocol
from torchx_prof.agent.backends.backend import Backend
from torchx_prof.agent.channel import Channel
from torchx_prof.agent.config import AgentConfig
from torchx_prof.agent.hooks import dynamo
from torchx_prof.agent.probes.layer_names import Layer, find_layers
from torchx_prof.agent.probes.moments import MomentStore
from torchx_prof.agent.probes.probe import Probe
from torchx_prof.rundir import tensor_stats

_NAMES_SHOWN = 8


class LayerProbes:
    """One window's probes. An error in a hook switches them off, and is raised when the step is over."""

    def __init__(self, config: AgentConfig, channel: Channel, backend: Backend) -> None:
        self._config = config
        self._channel = channel
        self.backend = backend
        self.store = MomentStore() if config.tensor_stats else None
        # What every hook reads: the step being probed, or None.
        self.step: int | None = None
        self.error: Exception | None = None
        self._layers: list[Layer] = []
        self._probes: list[Probe] = []
        self._handles: list[Any] = []
        self._models_by_name: dict[str, list[int]] = collections.defaultdict(list)
        self._find()
        # Code that is compiled with our hooks in it would be compiled again without them.
        self._unwatch = dynamo.watch_compiles(self._detach, self._attach)

    def begin_step(self, step: int) -> None:
        if self.error is not None:
            raise self.error
        if step == 1 and not self._probes:
            # Step 0 can begin before the model is built.
            self._find()
        if self.store is not None:
            self.store.relieve()
        self.step = step

    def remove(self) -> None:
        self.step = None
        self._unwatch()
        self._detach()

    def save(self, window: int, steps: range) -> None:
        if self.error is not None:
            raise self.error
        self._report_gaps(steps)
        if self.store is not None:
            moments = {key: value for key, value in self.store.fetch().items() if key.step in steps}
            if moments:
                path = os.path.join(self._config.scratch, f"window{window}.{os.getpid()}.tensors.json")
                tensor_stats.write_file(path, self._config.tensor_stats, moments)
                self._channel.send(protocol.File(window, "tensors", path))

    def name_for(self, layer: Layer) -> str:
        """Models may share a layer name. Later ones get `#2` and so on, in the order in which they run."""
        models = self._models_by_name[layer.name]
        if layer.model not in models:
            models.append(layer.model)
        number = models.index(layer.model)
        return f"{layer.name}#{number + 1}" if number else layer.name

    def _find(self) -> None:
        self._layers = find_layers()
        self._probes = [Probe(self, layer) for layer in self._matching() if not layer.compiled]
        self._attach()

    def _attach(self) -> None:
        self._detach()
        for probe in self._probes:
            self._handles += probe.attach()

    def _detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _matching(self) -> list[Layer]:
        return [layer for layer in self._layers if re.search(self._config.layers, layer.name)]

    def _report_gaps(self, steps: range) -> None:
        option, matching = f"layers={self._config.layers}", self._matching()
        if not matching:
            self._channel.note(f"{option} matches no module; the names are: {_some_names(self._layers)}")
        elif compiled := [layer for layer in matching if layer.compiled]:
            self._channel.note(
                f"{option} matches compiled modules, which are not probed: {_some_names(compiled)}"
            )
        elif steps and not self._models_by_name:
            self._channel.note(
                f"{option} matches only modules that were not called in the window, or only by compiled "
                f"or graphed code: {_some_names(matching)}"
            )


def _some_names(layers: list[Layer]) -> str:
    names = list(dict.fromkeys(layer.name for layer in layers))
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more or "(none)"
