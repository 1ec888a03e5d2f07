"""The page's sortable tables. Each says how many rows there are, and keeps the unusual ones."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from torchx_prof.analysis.steps import median
from torchx_prof.analysis.units import number_list
from torchx_prof.report.render.page.choice import choose

if TYPE_CHECKING:
    from torchx_prof.analysis.job.averages import JobAverage
    from torchx_prof.report.model import ReportModel

MAX_ROWS = 2000
_MAX_GROUPS = 500


def averages_data(report: ReportModel, cut: int) -> dict[str, Any]:
    return {name: _averages(rows, MAX_ROWS // cut) for name, rows in report.averages.items() if rows}


def _averages(rows: list[JobAverage], most: int) -> dict[str, Any]:
    numbers = range(len(rows))
    uneven = sorted(numbers, key=lambda n: rows[n].min_rank_ns - rows[n].max_rank_ns)
    kept = choose(numbers, most, (uneven, most // 4), (numbers, most))
    what = "the longest, and those that differ most between ranks"
    return {"rows": [rows[n] for n in kept], "count": len(rows), "kept": what}


def tensor_data(report: ReportModel, cut: int) -> dict[str, Any] | None:
    """Tensors with NaN or infinity come first, the earliest of them at the top."""
    if not (rows := report.tensor_stats):
        return None
    numbers, most = range(len(rows)), MAX_ROWS // cut
    broken = [n for n in numbers if rows[n].get("non_finite")]
    largest = sorted(numbers, key=lambda n: -max(abs(rows[n].get(k) or 0) for k in ("amax", "max", "min")))
    kept = choose(numbers, most, (broken, most), (largest, most // 8), (reversed(numbers), most // 2))
    kept.sort(key=lambda n: not rows[n].get("non_finite"))
    what = "non-finite ones first, then the largest, the last steps and an even choice of the rest"
    return {"rows": [rows[n] for n in kept], "count": len(rows), "kept": what}


def group_data(report: ReportModel, cut: int) -> dict[str, Any] | None:
    """Each group's collectives, the slowest against their equals first. None where no group has an equal."""
    equals: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for row in report.collectives:
        equals[row.operation, row.bytes, row.group_size].append(row.call_ns)
    if len(equals) == len(report.collectives):
        return None
    usual = {kind: median(times) for kind, times in equals.items()}
    rated = [(r.call_ns / max(usual[r.operation, r.bytes, r.group_size], 1), r) for r in report.collectives]
    rated.sort(key=lambda pair: -pair[0])
    rows = [
        {
            "name": f"{row.operation}, {number_list('rank', row.ranks)}",
            "ratio": round(ratio, 2),
            **{key: getattr(row, key) for key in ("bytes", "count", "transfer_ns", "wait_ns", "bus_gbps")},
        }
        for ratio, row in rated[: _MAX_GROUPS // cut]
    ]
    return {"rows": rows, "count": len(rated), "kept": "the slowest against their equals"}
