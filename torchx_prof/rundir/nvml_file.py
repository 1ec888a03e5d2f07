"""The `nvml` file: one window's samples of a host's GPUs."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from torchx_prof.rundir.atomic import replacing

FORMAT = 1
TIME_COLUMN = "time_ns"


@dataclass
class NvmlDevice:
    device: int
    samples: dict[str, list[int | float | None]]  # columns of equal length; None is a failed reading
    pci: str | None = None


@dataclass
class NvmlFile:
    source: str  # `nvml` or `nvml-gpm`
    devices: list[NvmlDevice]
    format: int = FORMAT

    def write(self, path: Path) -> None:
        with replacing(path) as draft:
            draft.write_text(json.dumps(self, default=vars))
