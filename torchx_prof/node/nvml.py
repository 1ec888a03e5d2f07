"""A helper process that names the job's GPUs and samples them. It only ever reads from NVML.

It prints one JSON line about the GPUs, and then obeys those on its input: start to sample, and save.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchx_prof.node.lines import LineReader, tell_supervisor
from torchx_prof.rundir.atomic import replacing

_INTERVAL_S = 0.1
# Past this, every other sample is dropped and the interval doubles.
_MOST_SAMPLES = 20_000
Sample = dict[str, float | int | None]


class Gpu:
    def __init__(self, nvml: Any, handle: Any, device: int) -> None:
        self._nvml, self._handle = nvml, handle
        self.device = device
        self.pci = os.fsdecode(nvml.nvmlDeviceGetPciInfo(handle).busId)
        self._gpm: list[Any] = []
        self.has_gpm = bool(self._read(lambda: nvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice))
        if self.has_gpm:
            self._gpm = [nvml.nvmlGpmSampleAlloc(), nvml.nvmlGpmSampleAlloc()]
            # A GPU that has GPM may still deny it to this user.
            self.has_gpm = self._read(lambda: nvml.nvmlGpmSampleGet(handle, self._gpm[1])) is not None

    def _read(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (self._nvml.NVMLError, AttributeError):
            return None

    def sample(self) -> Sample:
        nvml, handle = self._nvml, self._handle
        return {
            "time_ns": time.time_ns(),
            "gpu_util_pct": self._read(lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu),
            "power_w": self._read(lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000),
            "sm_clock_mhz": self._read(lambda: nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)),
            "memory_used_bytes": self._read(lambda: nvml.nvmlDeviceGetMemoryInfo(handle).used),
            "throttle_reasons": self._read(lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)),
        }

    def activity(self) -> Sample:
        """GPM's utilisation since the last call."""
        return (self._read(self._compare_gpm_samples) if self.has_gpm else None) or {}

    def _compare_gpm_samples(self) -> Sample:
        nvml = self._nvml
        wanted = {
            "sm_active_pct": nvml.NVML_GPM_METRIC_SM_UTIL,
            "tensor_active_pct": nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
            "dram_active_pct": nvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
        }
        self._gpm.reverse()
        nvml.nvmlGpmSampleGet(self._handle, self._gpm[1])
        request = nvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, len(wanted)
        request.sample1, request.sample2 = self._gpm
        for slot, metric in zip(request.metrics, wanted.values(), strict=False):
            slot.metricId = metric
        nvml.nvmlGpmMetricsGet(request)
        results = zip(wanted, request.metrics, strict=False)
        return {name: m.value if m.nvmlReturn == 0 and m.value == m.value else None for name, m in results}


def job_gpus(nvml: Any, visible: list[str] | None, count: int) -> list[Gpu]:
    """In CUDA's order. As in CUDA, the list ends at the first entry that names no GPU."""
    handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    chosen = handles if visible is None else []
    for entry in visible or ():
        if entry.startswith("MIG-"):
            instance = nvml.nvmlDeviceGetHandleByUUID(entry)
            named = [nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)]
        elif entry.startswith("GPU-"):
            named = [h for h in handles if os.fsdecode(nvml.nvmlDeviceGetUUID(h)).startswith(entry)]
        else:
            named = handles[int(entry) : int(entry) + 1] if entry.isdigit() else []
        if len(named) != 1:
            break
        chosen += named
    return [Gpu(nvml, handle, device) for device, handle in enumerate(chosen[: count or None])]


class Sampler:
    def __init__(self, gpus: list[Gpu], with_gpm: bool) -> None:
        self._gpus = gpus
        self._with_gpm = with_gpm and all(gpu.has_gpm for gpu in gpus)
        self.interval_s = _INTERVAL_S
        self._rows = [[gpu.sample() for gpu in gpus]]
        for gpu in gpus if self._with_gpm else ():
            gpu.activity()

    def sample(self) -> None:
        self._rows.append([gpu.sample() | (gpu.activity() if self._with_gpm else {}) for gpu in self._gpus])
        if len(self._rows) > _MOST_SAMPLES:
            self._rows = self._rows[::2]
            self.interval_s *= 2

    def save(self, path: Path) -> None:
        self.sample()
        devices = []
        for gpu, samples in zip(self._gpus, zip(*self._rows, strict=True), strict=True):
            names = dict.fromkeys(name for sample in samples for name in sample if sample[name] is not None)
            columns = {name: [sample.get(name) for sample in samples] for name in names}
            devices.append({"device": gpu.device, "pci": gpu.pci, "samples": columns})
        source = "nvml-gpm" if self._with_gpm else "nvml"
        with replacing(path) as draft:
            draft.write_text(json.dumps({"format": 1, "source": source, "devices": devices}))


def main(count: str, visible: str | None = None) -> int:
    try:
        import pynvml
    except ImportError:
        tell_supervisor(error="nvidia-ml-py is not installed where the job runs")
        return 0
    try:
        pynvml.nvmlInit()
        entries = None if visible is None else [entry.strip() for entry in visible.split(",")]
        gpus = job_gpus(pynvml, entries, int(count))
    except pynvml.NVMLError as error:
        tell_supervisor(error=f"NVML does not work here ({error})")
        return 0
    tell_supervisor(addresses=[gpu.pci for gpu in gpus], gpm=all(gpu.has_gpm for gpu in gpus))
    orders = LineReader(0)
    sampler: Sampler | None = None
    while not orders.ended:
        if not select.select([0], [], [], sampler.interval_s if sampler else None)[0] and sampler:
            sampler.sample()
        for order in orders.messages():
            if "save" not in order:
                sampler = sampler or Sampler(gpus, order["gpm"])
                continue
            if sampler:
                with contextlib.suppress(OSError):
                    sampler.save(Path(order["save"]))
            sampler = None
            tell_supervisor(saved=order["save"])
    return 0
