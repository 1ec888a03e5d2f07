"""A host's GPU metrics, as its device-metrics rank sees to them: nsys's counters, or else NVML."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import time
from pathlib import Path
from typing import Any

from torchx_prof.errors import RunFailed
from torchx_prof.host.children import ChildProcesses
from torchx_prof.host.runtime import python_command
from torchx_prof.json_lines import LineReader, encode
from torchx_prof.node import signals
from torchx_prof.node.record import RankRecord

_ANSWER_TIMEOUT_S = 30
_SAVE_TIMEOUT_S = 5


class MetricsRequired(Exception):
    """`gpu_metrics=on` cannot be met, and no fallback may hide it."""


class Nvml:
    """The helper process. NVML stays out of the supervisor, since a sick GPU can hang its calls."""

    def __init__(self, children: ChildProcesses, count: int, visible: str | None) -> None:
        command = python_command("workers.nvml_sampler", str(count), *([] if visible is None else [visible]))
        self._process = children.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        assert self._process.stdout is not None
        self._answers = LineReader(self._process.stdout.fileno())
        answer = self._answer(_ANSWER_TIMEOUT_S) or {"error": "NVML did not answer"}
        self.addresses: list[str] | None = answer.get("addresses")
        self.has_gpm: bool = answer.get("gpm", False)
        self.sick: list[int] = answer.get("sick", [])
        self.problem: str | None = None if self.addresses else answer.get("error", "the job sees no GPU")

    def start(self, with_gpm: bool) -> None:
        self._order(gpm=with_gpm)

    def save(self, path: Path) -> None:
        self._order(save=str(path))
        if (answer := self._answer(_SAVE_TIMEOUT_S)) is not None:
            self.sick = sorted({*self.sick, *answer["sick"]})
            return
        ended = self._answers.ended
        self.close()
        self.problem = (
            f"the NVML helper {signals.ending(self._process.wait()) if ended else 'stopped answering'}"
        )

    def close(self) -> None:
        self._process.kill()

    def _order(self, **order: object) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            os.write(self._process.stdin.fileno(), encode(**order))

    def _answer(self, timeout_s: float) -> dict[str, Any] | None:
        deadline = time.monotonic() + timeout_s
        while not self._answers.ended and (left := deadline - time.monotonic()) > 0:
            select.select([self._answers.fd], [], [], left)
            for answer in self._answers.messages():
                return answer
        return None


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
