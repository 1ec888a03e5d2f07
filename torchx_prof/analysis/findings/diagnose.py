"""The reasons why a job is slow, each with the time that it costs a step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchx_prof.analysis.findings.finding import Finding, LostTime
from torchx_prof.analysis.findings.hardware import hardware_findings
from torchx_prof.analysis.job.stragglers import MIN_STEPS, waits_by_rank
from torchx_prof.analysis.names import BLOCKING_CALL
from torchx_prof.analysis.steps import median
from torchx_prof.analysis.units import duration, number_list, plural, shortened

if TYPE_CHECKING:
    from torchx_prof.analysis.job.model import JobSummary
    from torchx_prof.analysis.job.stragglers import Straggler, Waits

# The share of a step from which lost time is worth a finding.
_INPUT_SHARE = 0.05
_LAUNCH_SHARE = 0.15
_HOST_SHARE = 0.10
_COMM_SHARE = 0.10
_IMBALANCE_SHARE = 0.10
_SYNC_SHARE = 0.03
_PAGEABLE_SHARE = 0.02

_INPUT_ADVICE = "more DataLoader workers, `pin_memory=True`, or data on a local disk"
_STRAGGLER_ADVICE = {
    "input": f"Check its shard and storage. Try {_INPUT_ADVICE}.",
    "gpu": "Compare its clocks and temperature with the others', and check that it gets no larger batches.",
    "host": "Look for work that only it does there, such as logging, and for shared CPU cores.",
    None: 'Mark parts of the step with `torchx_prof.range("name")` to see where it loses the time.',
}


def find_findings(job: JobSummary, stragglers: list[Straggler], waits: Waits) -> list[Finding]:
    """The costliest first."""
    found = [
        *_stragglers(job, stragglers),
        *_imbalance(job, stragglers, waits),
        *_input_stall(job, stragglers),
        *_launch_bound(job),
        *_host_stall(job, stragglers),
        *_exposed_communication(job, waits),
        *_synchronisation(job),
        *_pageable_copies(job),
        *hardware_findings(job),
    ]
    return sorted(found, key=lambda finding: -finding.lost_ns_per_step)


def _stragglers(job: JobSummary, stragglers: list[Straggler]) -> Iterator[Finding]:
    alike: dict[tuple[str | None, ...], list[Straggler]] = defaultdict(list)
    for straggler in stragglers:
        alike[straggler.cause, straggler.range, straggler.before_range].append(straggler)
    for group in alike.values():
        worst, ranks = group[0], sorted(straggler.rank for straggler in group)
        hosts = {straggler.host for straggler in group}
        who = number_list("Rank", ranks) + (f" on {worst.host}" if len(hosts) == 1 and worst.host else "")
        verb = "holds up the others by" if len(group) == 1 else "hold up the others by up to"
        lost = LostTime(job, ranks, worst.delay_ns_per_step)
        text = f"{who} {verb} {lost.amount}"
        if worst.place_ns_per_step is not None:
            text += f", with {duration(worst.place_ns_per_step)} more {_where_lost(worst)}"
        yield lost.finding(
            "straggler",
            f"{text}.",
            _STRAGGLER_ADVICE[worst.cause],
            steps_late=worst.steps_late,
            steps_compared=worst.steps_compared,
            range=worst.range,
        )


def _where_lost(straggler: Straggler) -> str:
    if straggler.range is not None:
        return f"in `{shortened(straggler.range)}`"
    if straggler.before_range is not None:
        return f"before `{shortened(straggler.before_range)}`"
    return "in kernels" if straggler.cause == "gpu" else "before the step's first kernel"


def _costly(job: JobSummary, lost_ns: dict[int, int], share: float) -> Iterator[LostTime]:
    """Yields once, if any rank loses that share of its step."""
    ranks = [rank for rank, time in lost_ns.items() if time > 0 and time >= share * job.rank_step_ns[rank]]
    if ranks:
        yield LostTime(job, ranks, median(lost_ns[rank] for rank in ranks))


def _cost(job: JobSummary, name: str, besides: list[Straggler] | None = None) -> dict[int, int]:
    """A straggler's delay has its own finding, and is not counted again."""
    delays = {straggler.rank: straggler.delay_ns_per_step for straggler in besides or ()}
    return {rank: getattr(cost, name) - delays.get(rank, 0) for rank, cost in job.costs.items()}


def _input_stall(job: JobSummary, stragglers: list[Straggler]) -> Iterator[Finding]:
    late = [straggler for straggler in stragglers if straggler.cause == "input"]
    for lost in _costly(job, _cost(job, "input_ns", late), _INPUT_SHARE):
        name = lost.window.input_range
        subject = "the GPU waits" if job.has_gpu else "training waits"
        when = f"in `{shortened(name)}`" if name else "before the step launches its first kernel"
        yield lost.finding(
            "input_stall",
            f"Input stall{lost.where}: {subject} {lost.amount} {when}.",
            f"Try {_INPUT_ADVICE}." if name else f"If that is data loading, try {_INPUT_ADVICE}.",
            range=name,
        )


def _launch_bound(job: JobSummary) -> Iterator[Finding]:
    for lost in _costly(job, _cost(job, "launch_gap_ns"), _LAUNCH_SHARE):
        kernels, compute = lost.typical("kernel_count"), lost.typical("compute_ns")
        mean = compute // max(kernels, 1)
        between = f"{kernels:,} kernels of {duration(mean)} on average" if kernels else "graph launches"
        yield lost.finding(
            "launch_bound",
            f"Launch-bound{lost.where}: the GPU idles {lost.amount} in short gaps between {between}.",
            "Try larger batches, CUDA graphs, `torch.compile` or a fused optimizer. Tracing widens the gaps.",
            kernel_count=kernels,
            mean_kernel_ns=mean,
        )


def _host_stall(job: JobSummary, stragglers: list[Straggler]) -> Iterator[Finding]:
    late = [straggler for straggler in stragglers if straggler.cause in ("host", None)]
    for lost in _costly(job, _cost(job, "host_gap_ns", late), _HOST_SHARE):
        yield lost.finding(
            "host_stall",
            f"Host stall{lost.where}: the GPU idles {lost.amount} in long gaps with nothing launched.",
            "See them with `torchx-prof timeline`. Suspect logging, Python loops and garbage collection.",
            idle_ns=lost.typical("idle_ns"),
        )


def _exposed_communication(job: JobSummary, waits: Waits) -> Iterator[Finding]:
    exposed: dict[int, list[int]] = defaultdict(list)
    for key, steps in job.ranks_of_step.items():
        cost = {rank: step.cost.exposed_comm_ns for rank, step in steps.items()}
        for group in filter(None, waits.get(key, [])):
            # The last rank to arrive waits for nobody, so its figure is the transfer alone.
            transfer = cost[min(group, key=group.__getitem__)]
            cost |= {rank: min(cost[rank] - waited, transfer) for rank, waited in group.items()}
        for rank, time in cost.items():
            exposed[rank].append(time)
    lost_ns = {rank: median(times) for rank, times in exposed.items()}
    for lost in _costly(job, lost_ns, _COMM_SHARE):
        waiting = ", waits for late ranks aside" if waits else ""
        yield lost.finding(
            "exposed_communication",
            f"Exposed communication{lost.where}: {lost.amount} with no compute beside it{waiting}.",
            "Try gradient accumulation or bf16 gradients, and check NCCL's link with `NCCL_DEBUG=INFO`.",
            exposed_comm_ns=lost.typical("exposed_comm_ns"),
        )


def _imbalance(job: JobSummary, stragglers: list[Straggler], waits: Waits) -> Iterator[Finding]:
    """Waiting that no one rank is to blame for."""
    steps = [waited for waited in waits_by_rank(waits).values() if waited]
    if stragglers or len(steps) < MIN_STEPS:
        return
    lost_ns = median(sum(waited.values()) / len(waited) for waited in steps)
    for lost in _costly(job, {rank: lost_ns for waited in steps for rank in waited}, _IMBALANCE_SHARE):
        yield lost.finding(
            "imbalance",
            f"Imbalance: ranks wait {lost.amount} for the last one, and no rank is steadily last.",
            "Even out the batches, for example by sequence length, and collect garbage on all ranks at once.",
            steps_compared=len(steps),
        )


def _synchronisation(job: JobSummary) -> Iterator[Finding]:
    for lost in _costly(job, _cost(job, "sync_gap_ns"), _SYNC_SHARE):
        count = lost.typical("sync_count")
        calls = (row.name for row in lost.window.averages.get("cuda_calls", []))
        call = next((name for name in calls if BLOCKING_CALL.search(name)), "")
        yield lost.finding(
            "synchronisation",
            f"Synchronisation{lost.where}: the GPU idles {lost.amount} after blocking calls "
            f"({count:,}{lost.per_step}, mostly `{shortened(call)}`).",
            "Move `.item()`, `.cpu()`, printing of tensors and `synchronize()` out of the step.",
            sync_count=count,
            call=call,
        )


def _pageable_copies(job: JobSummary) -> Iterator[Finding]:
    for lost in _costly(job, _cost(job, "pageable_ns"), _PAGEABLE_SHARE):
        count = lost.typical("pageable_count")
        yield lost.finding(
            "pageable_copies",
            f"Pageable copies{lost.where}: {lost.amount} goes to {plural(count, 'unpinned transfer')}.",
            "Use `pin_memory=True` and `.to(device, non_blocking=True)`.",
            copy_count=count,
        )
