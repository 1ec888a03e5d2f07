"""Findings about the GPUs themselves: tensor cores that stay unused, and clocks that drop."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING

from torchx_prof.analysis.blame.where import Located, Where
from torchx_prof.analysis.findings import advice
from torchx_prof.analysis.findings.finding import Finding, LostTime, saving_without, within_the_hosts_pace
from torchx_prof.analysis.names import MATRIX_KERNEL, PLAIN_FP32_KERNEL
from torchx_prof.analysis.steps import median
from torchx_prof.notation import pci_slot

if TYPE_CHECKING:
    from torchx_prof.analysis.blame.analysis import JobAnalysis
    from torchx_prof.analysis.job.model import JobSummary
    from torchx_prof.summary.model import Device, Metrics

_MATRIX_SHARE_OF_STEP = 0.15
_BUSY_SM_PCT = 30
_IDLE_TENSOR_SHARE_OF_SM = 0.05
_FIRST_TENSOR_CORES = (7, 0)
_THROTTLED_PCT = 10
_CLOCK_DROP = 0.10


def hardware_findings(analysis: JobAnalysis) -> list[Finding]:
    job = analysis.job
    sampled = metrics_by_rank(job)
    return [*_idle_tensor_cores(job, sampled), *_throttling(analysis, sampled)]


def metrics_by_rank(job: JobSummary) -> dict[int, list[Metrics]]:
    """One rank samples all GPUs of its host. This hands each rank those of its own GPU."""
    sampled: dict[object, list[Metrics]] = defaultdict(list)
    for rank in job.ranks:
        sampled[rank.host or rank.rank] += rank.metrics
    found = {}
    for rank in job.ranks:
        if rank.rank in job.steady and rank.rank is not None:
            device = job.first_steady_window(rank.rank).main_device
            if own := [metrics for metrics in sampled[rank.host or rank.rank] if _same_gpu(device, metrics)]:
                found[rank.rank] = own
    return found


def _same_gpu(device: Device, metrics: Metrics) -> bool:
    """Device numbers differ between processes that see different GPUs, so they are the last resort."""
    if device.pci and metrics.pci:
        return pci_slot(device.pci) == pci_slot(metrics.pci)
    return device.device == metrics.device


def _mean(metrics: list[Metrics], name: str) -> float | None:
    values = [entry.means[name] for entry in metrics if name in entry.means]
    return fmean(values) if values else None


def _idle_tensor_cores(job: JobSummary, sampled: dict[int, list[Metrics]]) -> Iterator[Finding]:
    """The time is that of the matrix kernels concerned: the most that could be won."""
    verdicts = {True: functools.cache(MATRIX_KERNEL.search), False: functools.cache(PLAIN_FP32_KERNEL.search)}
    at_stake, activity = {}, []
    for rank in job.steady:
        sm, tensor = (_mean(sampled.get(rank, []), name) for name in ("sm_active_pct", "tensor_active_pct"))
        measured_idle = bool(
            sm and tensor is not None and sm >= _BUSY_SM_PCT and tensor < _IDLE_TENSOR_SHARE_OF_SM * sm
        )
        device = job.first_steady_window(rank).main_device
        rows = device.averages.get("kernels", [])
        matches = verdicts[measured_idle]
        rows = [row for row in rows if matches(row.name)]
        rows += device.averages.get("graphs", []) if measured_idle else []
        time = sum(row.total_ns if row.per_step_ns is None else row.per_step_ns for row in rows)
        matters = time and time >= _MATRIX_SHARE_OF_STEP * job.rank_step_ns[rank]
        if matters and (advice.generation(device) or _FIRST_TENSOR_CORES) >= _FIRST_TENSOR_CORES:
            at_stake[rank], longest = time, rows[0].name
            activity += [(sm or 0.0, tensor or 0.0)] if measured_idle else []
    if not at_stake:
        return
    lost_time = LostTime(job, list(at_stake), median(at_stake.values()))
    lost_time.located = Located(Where(operator=longest))
    text, sm, tensor = f"fp32 matrix kernels that cannot use them take {lost_time.amount}", None, None
    if activity:
        sm, tensor = (round(fmean(column), 1) for column in zip(*activity, strict=True))
        text = f"{tensor}% active against {sm}% for the SMs, while matrix work takes {lost_time.amount}"
    yield lost_time.finding(
        "idle_tensor_cores",
        f"Idle tensor cores{lost_time.on_ranks}: {text}.",
        f"Try {_faster_types(lost_time.window.main_device)}, and sizes divisible by 8.",
        None,
        "",
        sm_active_pct=sm,
        tensor_active_pct=tensor,
    )


def _faster_types(device: Device) -> str:
    if advice.half_precision(device) == "fp16":
        return "fp16 autocast with a `GradScaler`"
    # Few of AMD's GPUs have TF32.
    return "bf16 autocast" + (
        "" if advice.is_amd(device) else ' or `torch.set_float32_matmul_precision("high")`'
    )


def _throttling(analysis: JobAnalysis, sampled: dict[int, list[Metrics]]) -> Iterator[Finding]:
    """The time is what compute would save at the highest clock seen in the job."""
    job = analysis.job
    peak = max((entry.peak_clock_mhz or 0 for metrics in sampled.values() for entry in metrics), default=0)
    lost, clocks, shares, reasons = {}, [], [], set()
    for rank, metrics in sampled.items():
        clock = _mean(metrics, "sm_clock_mhz")
        drop = 1 - clock / peak if clock and peak else 0
        flags = [entry.throttled_pct for entry in metrics if entry.throttled_pct is not None]
        # An idle GPU lowers its clock too, so without NVML's flags only a busy one counts.
        busy = (_mean(metrics, "sm_active_pct") or 0) >= _BUSY_SM_PCT
        if (fmean(flags) >= _THROTTLED_PCT) if flags else (busy and drop >= _CLOCK_DROP):
            lost[rank] = int(job.costs[rank].compute_ns * drop)
            clocks += [clock] if clock else []
            shares += flags
            reasons |= {reason for entry in metrics for reason in entry.throttle_reasons}
    if not lost:
        return
    lost_time = LostTime(job, list(lost), median(lost.values()))
    share, clock = round(fmean(shares)) if shares else None, round(fmean(clocks)) if clocks else None
    facts = [f"NVML reports {' and '.join(sorted(reasons))} in {share}% of samples"] if shares else []
    facts += (
        [f"the clock averages {clock} of {peak:.0f} MHz, which costs {lost_time.amount}"] if clocks else []
    )
    yield lost_time.finding(
        "throttling",
        f"Throttling{lost_time.on_ranks}: {'; '.join(facts)}.",
        "Check the power limit and cooling with `nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE`.",
        within_the_hosts_pace(job, saving_without(analysis, lost_time, lost)),
        "the GPUs run at the highest clock seen",
        throttled_pct=share,
        sm_clock_mhz=clock,
        peak_clock_mhz=peak or None,
    )
