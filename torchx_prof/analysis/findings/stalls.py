"""Findings about a rank's own time in which its GPU does not compute."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import structs

from torchx_prof.analysis.blame.where import Located
from torchx_prof.analysis.findings import advice
from torchx_prof.analysis.findings.finding import Finding, costly, saving_without, within_the_hosts_pace
from torchx_prof.analysis.names import BLOCKING_CALL
from torchx_prof.analysis.steps import median
from torchx_prof.analysis.units import duration, percent, plural, shortened

if TYPE_CHECKING:
    from torchx_prof.analysis.blame.analysis import JobAnalysis

# The share of a step from which lost time is worth a finding.
_INPUT_SHARE = 0.05
_LAUNCH_SHARE = 0.15
_HOST_SHARE = 0.10
_SYNC_SHARE = 0.03
_PAGEABLE_SHARE = 0.02
_COPIES_SHARE = 0.10
_UNEXPLAINED_SHARE = 0.10
# Short gaps between queued kernels are usual up to this share.
_SHORT_GAPS_SHARE = 0.25

_UNPLACED = "The trace shows no range or call there. Record with `torchx-prof`, whose samples name the line."
_HOST_COPIES = (
    "Copy on a stream of its own, a step ahead, or move less: a smaller type, or data kept on the GPU."
)
_DEVICE_COPIES = (
    "Look for needless `.clone()`, `.contiguous()` and `torch.cat`, and for tensors that are zeroed."
)
_UNTRACED_GRAPH = (
    "The step launches a CUDA graph, whose kernels may not have been traced. "
    "Record it under nsys with `cuda_graph_trace=node`."
)
_SHARED_GPU = "Another process may share the GPU, or a stream may wait for an event. GPU metrics would tell."


def stall_findings(analysis: JobAnalysis) -> Iterator[Finding]:
    for source in (
        _input_stall,
        _launch_bound,
        _host_stall,
        _synchronisation,
        _pageable,
        _copies,
        _unexplained,
    ):
        yield from source(analysis)


def _cost(analysis: JobAnalysis, name: str, *causes: str | None) -> dict[int, int]:
    """The delay of a straggler with one of these causes has its own finding, and is not counted again."""
    delays = {s.rank: s.delay_ns_per_step for s in analysis.stragglers if s.cause in causes}
    return {r: max(getattr(cost, name) - delays.get(r, 0), 0) for r, cost in analysis.job.costs.items()}


def _input_stall(analysis: JobAnalysis) -> Iterator[Finding]:
    job, lost_ns = analysis.job, _cost(analysis, "input_ns", "input")
    for lost in costly(job, lost_ns, _INPUT_SHARE, "input"):
        name = lost.window.input_range or ("data" if "data" in lost.window.phases else None)
        if name and lost.located.where.range is None:
            where = structs.replace(lost.located.where, range=name)
            lost.located = Located(where, lost.located.ns or lost.lost_ns)
        subject = "the GPU waits" if job.has_gpu else "training waits"
        when = lost.place.removeprefix(",") if lost.place.startswith(", in") else lost.place
        if name is None:
            when = f" before the step launches its first kernel{lost.place}"
        yield lost.finding(
            "input_stall",
            f"Input stall{lost.on_ranks}: {subject} {lost.amount}{when}.",
            f"Try {advice.INPUT}." if name else f"If that is data loading, try {advice.INPUT}.",
            saving_without(analysis, lost, lost_ns, first=True),
            "the data is there when it is needed",
            range=name,
        )


def _launch_bound(analysis: JobAnalysis) -> Iterator[Finding]:
    lost_ns = _cost(analysis, "launch_gap_ns")
    for lost in costly(analysis.job, lost_ns, _LAUNCH_SHARE, "launch_gap"):
        kernels, compute = lost.typical("kernel_count"), lost.typical("compute_ns")
        mean = compute // max(kernels, 1)
        between = f"{kernels:,} kernels of {duration(mean)} on average" if kernels else "graph launches"
        yield lost.finding(
            "launch_bound",
            f"Launch-bound{lost.on_ranks}: the GPU idles {lost.amount} in short gaps between {between}"
            f"{lost.place}.",
            "Try larger batches, CUDA graphs, `torch.compile` or a fused optimizer. Tracing widens the gaps.",
            saving_without(analysis, lost, lost_ns),
            "the gaps are gone",
            kernel_count=kernels,
            mean_kernel_ns=mean,
        )


def _host_stall(analysis: JobAnalysis) -> Iterator[Finding]:
    job, lost_ns = analysis.job, _cost(analysis, "host_gap_ns", "host", None)
    for lost in costly(job, lost_ns, _HOST_SHARE, "host_gap"):
        what = f"training pauses {lost.amount}"
        if job.has_gpu:
            what = f"the GPU idles {lost.amount} in long gaps with nothing launched"
        yield lost.finding(
            "host_stall",
            f"Host stall{lost.on_ranks}: {what}{lost.place}.",
            advice.for_place(lost.located.where) or _UNPLACED,
            saving_without(analysis, lost, lost_ns),
            "the stall is gone",
            idle_ns=lost.typical("idle_ns"),
        )


def _synchronisation(analysis: JobAnalysis) -> Iterator[Finding]:
    # A straggler's stall that follows a blocking call lies in both kinds of gap.
    delays = {s.rank: s.delay_ns_per_step for s in analysis.stragglers if s.cause in ("host", None)}
    lost_ns = {
        rank: max(cost.sync_gap_ns - max(delays.get(rank, 0) - cost.host_gap_ns, 0), 0)
        for rank, cost in analysis.job.costs.items()
    }
    for lost in costly(analysis.job, lost_ns, _SYNC_SHARE, "sync_gap"):
        count = lost.typical("sync_count")
        calls = (row.name for row in lost.window.averages.get("cuda_calls", []))
        call = lost.located.where.call or next((name for name in calls if BLOCKING_CALL.search(name)), "")
        where = lost.located.where
        place = lost.place if where.range or where.source or where.operator != call else ""
        yield lost.finding(
            "synchronisation",
            f"Synchronisation{lost.on_ranks}: the GPU idles {lost.amount} after blocking calls "
            f"({count:,}{lost.per_step}, mostly `{shortened(call)}`){place}.",
            "Move `.item()`, `.cpu()`, printing of tensors and `synchronize()` out of the step.",
            saving_without(analysis, lost, lost_ns),
            "the host keeps its lead",
            sync_count=count,
            call=call,
        )


def _pageable(analysis: JobAnalysis) -> Iterator[Finding]:
    job, lost_ns = analysis.job, _cost(analysis, "pageable_ns")
    # One that runs beside kernels costs the GPU nothing.
    exposed = {rank: min(ns, job.costs[rank].exposed_memory_ns) for rank, ns in lost_ns.items()}
    for lost in costly(job, lost_ns, _PAGEABLE_SHARE, "pageable"):
        count, site = lost.typical("pageable_count"), lost.located.site and f", {lost.located.site}"
        yield lost.finding(
            "pageable_copies",
            f"Pageable copies{lost.on_ranks}: {lost.amount} goes to {plural(count, 'unpinned transfer')}"
            f"{site}.",
            "Use `pin_memory=True` and `.to(device, non_blocking=True)`.",
            saving_without(analysis, lost, exposed),
            "the copies run beside compute",
            copy_count=count,
        )


def _copies(analysis: JobAnalysis) -> Iterator[Finding]:
    job = analysis.job
    lost_ns = {rank: max(cost.exposed_memory_ns - cost.pageable_ns, 0) for rank, cost in job.costs.items()}
    for lost in costly(job, lost_ns, _COPIES_SHARE, "copies"):
        rows = (row.name for row in lost.window.main_device.averages.get("copies", []))
        name = next((name for name in rows if "Pageable" not in name), "")
        site = lost.located.site and f", {lost.located.site}"
        yield lost.finding(
            "copies",
            f"Copies{lost.on_ranks}: {lost.amount} with no kernel beside them, mostly `{name}`{site}.",
            _DEVICE_COPIES if "DtoD" in name or "Memset" in name else _HOST_COPIES,
            within_the_hosts_pace(job, saving_without(analysis, lost, lost_ns)),
            "the copies run beside compute",
            copy=name,
        )


def _unexplained(analysis: JobAnalysis) -> Iterator[Finding]:
    job, lost_ns = analysis.job, {}
    for rank, step_ns in job.rank_step_ns.items() if job.has_gpu else ():
        idle = median(step.unexplained_ns for step in job.steady[rank].values())
        lost_ns[rank] = idle if idle >= _SHORT_GAPS_SHARE * step_ns else job.costs[rank].queued_gap_ns
    for lost in costly(job, lost_ns, _UNEXPLAINED_SHARE, "queued_gap"):
        calls = lost.window.averages.get("cuda_calls", [])
        graphs = any("GraphLaunch" in row.name for row in calls)
        meanwhile = f" The host is then {lost.located.site}." if lost.located.site else ""
        share = percent(lost.lost_ns, job.step_ns)
        yield lost.finding(
            "unexplained_idle",
            f"Unexplained idle time{lost.on_ranks}: the GPU idles for {share} of the time, "
            f"{duration(lost.lost_ns)}{lost.per_step}, though its next work is already launched.{meanwhile}",
            _UNTRACED_GRAPH if graphs else _SHARED_GPU,
            None,
            "",
            idle_ns=lost.typical("idle_ns"),
        )
