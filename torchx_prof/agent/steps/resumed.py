"""`first_step=auto`: finds out how many steps the trainer or the optimizer had made before this process."""

from __future__ import annotations

import sys
from typing import Any

from torchx_prof.agent import gpu, live_objects

# Long, since a first step can take minutes, and a rank that gives up numbers its steps unlike the others.
_GPU_LIMIT_S = 300.0
UNKNOWN = (
    "first_step=auto found no step count in a trainer or in the optimizer (SGD keeps none), so steps count "
    "from 0; give first_step as a number"
)
# A module, its trainer's class, the path to its count, and whether that includes the update just made.
_TRAINERS = (
    ("transformers.trainer", "Trainer", "state.global_step", False),
    ("lightning.pytorch.trainer.trainer", "Trainer", "global_step", False),
    ("pytorch_lightning.trainer.trainer", "Trainer", "global_step", False),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "global_steps", True),
)


class ResumedCount:
    def __init__(self) -> None:
        self._restored: int | None = None
        self._updated: int | None = None

    def built(self, optimizer: Any) -> None:
        """torch builds an optimizer anew as it loads its state. That count holds if an update is skipped."""
        if (count := _updates_of(optimizer)) is not None:
            self._restored = max(self._restored or 0, count)

    def updated(self, optimizer: Any) -> None:
        """For a state that was loaded in place."""
        if self._updated is None and (count := _updates_of(optimizer)):
            self._updated = count - 1

    def first_step(self) -> int | None:
        """Ask as the first step ends. A trainer is believed first: its count includes skipped updates."""
        counts = (_of_megatron(), *_of_trainers(), self._restored, self._updated)
        known = [count for count in counts if count is not None]
        return next(filter(None, known), 0) if known else None


def _of_megatron() -> int | None:
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    return _whole(getattr(arguments, "iteration", None))


def _of_trainers() -> list[int]:
    counts = []
    for module, name, path, includes_update in _TRAINERS:
        if (kind := getattr(sys.modules.get(module), name, None)) is not None:
            for found in live_objects.instances(kind):
                for attribute in path.split("."):
                    found = getattr(found, attribute, None)
                if (count := _whole(found)) is not None:
                    counts.append(max(count - includes_update, 0))
    return counts


def _updates_of(optimizer: Any) -> int | None:
    """Adam and its kin count for each parameter. Apex's and DeepSpeed's fused ones count for each group."""
    groups = getattr(optimizer, "param_groups", [])
    holders = [*getattr(optimizer, "state", {}).values(), *groups]
    counts = [holder["step"] for holder in holders if isinstance(holder, dict) and "step" in holder][:64]
    if not all(gpu.can_be_read(count, _GPU_LIMIT_S) for count in counts if getattr(count, "is_cuda", False)):
        return None
    # A parameter that had no gradient in some steps lags behind.
    return max((count for count in map(_whole, counts) if count is not None), default=None)


def _whole(value: Any) -> int | None:
    try:
        return max(int(value), 0)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
