"""A host's GPU metrics, which its device-metrics rank collects: nsys's counters, or else NVML."""

from __future__ import annotations

from pathlib import Path

from torchx_prof.errors import RunFailed
from torchx_prof.node.metrics.nvml import Nvml
from torchx_prof.node.record import RankRecord


class MetricsRequired(Exception):
    """`gpu_metrics=on` cannot be met, and no fallback may hide it."""


class GpuMetrics:
    def __init__(self, nvml: Nvml, record: RankRecord, required: bool) -> None:
        self._nvml = nvml
        self._record = record
        self._required = required
        self._sampling = False

    def addresses(self) -> list[str] | None:
        if self._nvml.addresses == []:
            raise RunFailed("the job sees no GPU")
        return self._nvml.addresses

    def counters_granted(self) -> None:
        self._record.status.metrics_source = "nsys"
        if self._nvml.problem:
            self._record.warn(f"power, clocks, memory and throttling are not sampled: {self._nvml.problem}")

    def counters_refused(self, cause: str) -> None:
        if self._required:
            raise MetricsRequired(
                f"gpu_metrics=on, but {cause.rstrip('.')}. Use gpu_metrics=auto to go on without them"
            )
        self._use_nvml(cause)
        source = self._record.status.metrics_source
        outcome = "come from NVML instead of nsys" if source else "are lost"
        self._record.say(f"GPU metrics {outcome}: {self._record.status.metrics_reason}")

    def without_nsys(self) -> None:
        if self._nvml.problem:
            self.counters_refused(self._nvml.problem)
        else:
            self._use_nvml("backend=torch reads no counters")

    def _use_nvml(self, cause: str) -> None:
        status, problem = self._record.status, self._nvml.problem
        status.metrics_source = None if problem else "nvml-gpm" if self._nvml.has_gpm else "nvml"
        status.metrics_reason = cause if problem in (None, cause) else f"{cause.rstrip('.')}; {problem}"

    def begin_window(self) -> None:
        if not self._sampling and not self._nvml.problem:
            self._sampling = True
            self._nvml.start(with_gpm=self._record.status.metrics_source != "nsys")

    def end_window(self, path: Path) -> bool:
        """Whether `path` now holds the window's samples."""
        sampling, self._sampling = self._sampling, False
        if sampling:
            self._nvml.save(path)
            if self._nvml.problem:
                self._record.warn(f"NVML's samples are lost from here on: {self._nvml.problem}")
            for device in self._nvml.sick:
                self._record.warn(f"GPU {device} does not answer NVML, so its samples are lost; check it")
        return sampling and path.exists()

    def close(self) -> None:
        self._nvml.close()
