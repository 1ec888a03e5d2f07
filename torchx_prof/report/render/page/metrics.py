"""The page's GPU metrics: every GPU's means, and the samples of those that matter."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchx_prof.analysis.findings.hardware import metrics_by_rank
from torchx_prof.analysis.units import number_list
from torchx_prof.report.render.page.choice import choose

if TYPE_CHECKING:
    from torchx_prof.analysis.job.model import Rank
    from torchx_prof.report.model import ReportModel
    from torchx_prof.report.render.page.focus import Focus
    from torchx_prof.summary.model import Metrics

_MAX_SERIES = 48
_MAX_ROWS = 1024
_MAX_MARKS = 200
_COLUMNS = (
    "gpu_util_pct",
    "sm_active_pct",
    "tensor_active_pct",
    "dram_active_pct",
    "sm_clock_mhz",
    "power_w",
)


class _Sampled(NamedTuple):
    collector: Rank
    metrics: Metrics
    users: list[int]  # the ranks that work on this GPU


def metrics_data(report: ReportModel, focus: Focus, cut: int) -> dict[str, Any] | None:
    if not any(rank.metrics for rank in report.job.ranks):
        return None
    users: dict[int, list[int]] = {}
    for number, own in metrics_by_rank(report.job).items():
        for each in own:
            users.setdefault(id(each), []).append(number)
    gpus = [_Sampled(rank, m, users.get(id(m), [])) for rank in report.job.ranks for m in rank.metrics]
    order = {rank: place for place, rank in reversed(list(enumerate(focus.named_ranks())))}
    numbers = range(len(gpus))
    places = sorted((order[rank], n) for n in numbers for rank in gpus[n].users if rank in order)
    named = [n for _, n in places]
    odd = _by_oddness(gpus)

    def kept(limit: int) -> list[int]:
        return choose(numbers, limit, (named, limit // 2), (odd, limit // 4))

    charted = kept(max(_MAX_SERIES // cut, 2))
    listed = {*kept(_MAX_ROWS // cut), *charted}
    notes = [
        f"The {place} {len(shown):,} of {len(gpus):,} GPUs: those of the ranks that findings name, unusual "
        "ones, and an even choice of the rest."
        for place, shown in (("charts have", charted), ("table has", listed))
        if len(shown) < len(gpus)
    ]
    first = [n for n in odd if n in listed]
    return {
        "series": [_series(gpus[n]) for n in charted],
        "opening": _label(gpus[next((n for n in named if n in charted), charted[0])]),
        "rows": [{"name": _label(gpus[n]), **_means(gpus[n].metrics)} for n in first],
        "count": len(gpus),
        "notes": notes,
    }


def _means(metrics: Metrics) -> dict[str, float | None]:
    known = {name: metrics.means[name] for name in _COLUMNS if name in metrics.means}
    return {**known, "throttled_pct": metrics.throttled_pct}


def _by_oddness(gpus: list[_Sampled]) -> list[int]:
    """By the largest distance of any mean from the median GPU's, as a share of the highest."""
    distance = np.zeros(len(gpus))
    for name in (*_COLUMNS, "throttled_pct"):
        values = np.array([_means(gpu.metrics).get(name) for gpu in gpus], float)
        if (values > 0).any():
            scale = 100 if name.endswith("_pct") else np.nanmax(values)
            distance = np.fmax(distance, abs(values - np.nanmedian(values)) / scale)
    return np.argsort(-distance, kind="stable").tolist()


def _label(gpu: _Sampled) -> str:
    rank, metrics = gpu.collector, gpu.metrics
    same = sorted(other.start_ns for other in rank.metrics if other.device == metrics.device)
    words = [f"{rank.host or f'host of rank {rank.rank}'} GPU {metrics.device}"]
    words += [number_list("rank", gpu.users)] * bool(gpu.users)
    words += [f"recording {same.index(metrics.start_ns) + 1}"] * (len(same) > 1)
    return ", ".join(words)


def _series(gpu: _Sampled) -> dict[str, Any]:
    metrics = gpu.metrics
    length = max(metrics.end_ns - metrics.start_ns, 1)
    # The collector's own steps are on the same host's clock as the samples.
    steps = [
        [span.step, start, start + span.length_ns]
        for window in gpu.collector.windows
        for span in window.steps
        if span.step is not None
        and -span.length_ns < (start := window.origin_ns + span.begin_ns - metrics.start_ns) < length
    ]
    return {
        "label": _label(gpu),
        "users": gpu.users,
        "source": metrics.source,
        "length": length,
        "means": metrics.means,
        "series": metrics.series,
        "steps": steps[:: len(steps) // _MAX_MARKS + 1],
    }
