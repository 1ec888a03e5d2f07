"""Prints NVML's view of each visible GPU, once. A sick GPU can hang NVML, so this is a process of its own."""

from __future__ import annotations

import functools
from typing import Any

from torchx_prof.json_lines import tell_supervisor
from torchx_prof.rundir.evidence import GpuState
from torchx_prof.workers.nvml_sampler import Gpu, call_in_threads, job_gpus


def main(visible: str | None = None) -> int:
    try:
        import pynvml
    except ImportError:
        return 0
    try:
        pynvml.nvmlInit()
        gpus = job_gpus(pynvml, (visible and [entry.strip() for entry in visible.split(",")]) or None, 0)
    except pynvml.NVMLError:
        return 0
    for device, state in enumerate(call_in_threads([functools.partial(_state, gpu) for gpu in gpus])):
        tell_supervisor(**vars(state or GpuState(device, answers=False)))
    return 0


def _state(gpu: Gpu | None) -> GpuState | None:
    if gpu is None:
        return None
    sample: dict[str, Any] = {name: value and round(value) for name, value in gpu.sample().items()}
    figures = {
        name: sample[name] for name in ("memory_used_bytes", "power_w", "sm_clock_mhz", "throttle_reasons")
    }
    return GpuState(gpu.device, util_pct=sample["gpu_util_pct"], ecc_errors=gpu.ecc_errors(), **figures)
