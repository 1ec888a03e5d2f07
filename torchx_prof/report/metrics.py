"""A report's figures as one flat dictionary, for experiment trackers. docs/runs.md lists the names."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator

from torchx_prof.report.model import BREAKDOWN, ReportModel

_Figures = Iterator[tuple[str, float | None]]
_GPU_MEANS = ("sm_active_pct", "tensor_active_pct", "dram_active_pct", "gpu_util_pct", "power_w")
_MEMORY = ("peak_allocated_bytes", "peak_reserved_bytes", "peak_rss_bytes", "headroom_bytes")


def metrics_of(report: ReportModel) -> dict[str, float]:
    """Names hold only letters and underscores, since W&B cannot sort by others."""
    groups = (_steps, _verdict, _resources, _step_log)
    figures = (figure for group in groups for figure in group(report))
    return {name: float(value) for name, value in figures if value is not None and math.isfinite(value)}


def _ms(ns: int | None) -> float | None:
    return None if ns is None else ns / 1e6


def _steps(report: ReportModel) -> _Figures:
    if not (report.job.steady and report.job.marked):
        return
    yield "step_ms", _ms(report.step_ns)
    yield "mean_step_ms", _ms(report.mean_step_ns)
    for name in BREAKDOWN if report.job.has_gpu else ():
        yield f"{name.removesuffix('_ns')}_ms", _ms(getattr(report.typical_step, name))
    for phase, time in (report.phases or {}).items():
        yield f"phase_{phase}_ms", _ms(time)


def _verdict(report: ReportModel) -> _Figures:
    yield "ranks", len(report.job.ranks)
    yield "complete", report.complete
    yield "hung", report.hang is not None
    yield "failed", report.failure is not None
    yield "findings", len(report.findings)
    # Without steps to judge, a zero would claim that nothing is wrong.
    if report.job.steady and report.job.marked:
        yield "stragglers", len(report.stragglers)
        yield "straggler_delay_ms", _ms(max((s.delay_ns_per_step for s in report.stragglers), default=0))
        savings = [f.saves_ns_per_step for f in report.findings if f.saves_ns_per_step is not None]
        yield "best_saving_ms", _ms(max(savings, default=None if report.findings else 0))


def _resources(report: ReportModel) -> _Figures:
    if compute := report.compute:
        yield "tflops_per_gpu", compute.tflops_per_gpu
        yield "mfu_pct" if compute.basis == "model" else "operator_utilisation_pct", compute.utilisation_pct
    for name in _MEMORY if report.memory else ():
        yield name, getattr(report.memory, name)
    # Each operation's largest message is the one that shows what the links can do.
    timed = (row for row in report.collectives if row.bus_gbps is not None)
    largest = {row.operation: row for row in sorted(timed, key=lambda row: (row.bytes, -(row.bus_gbps or 0)))}
    for operation, row in largest.items():
        yield f"{operation}_bus_gbps", row.bus_gbps
    samples = defaultdict(list)
    for gpu in (gpu for rank in report.job.ranks for gpu in rank.metrics):
        for name in gpu.means.keys() & _GPU_MEANS:
            samples[name].append(gpu.means[name])
    for name in sorted(samples):
        yield name, statistics.fmean(samples[name])


def _step_log(report: ReportModel) -> _Figures:
    if history := report.history:
        yield "log_steps", history.steps
        yield "log_step_ms", _ms(history.median_step_ns)
        yield "log_mean_step_ms", _ms(history.mean_step_ns)
        for phase, time in history.phases.items():
            yield f"log_{phase}_ms", _ms(time)
