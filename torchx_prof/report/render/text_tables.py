"""The text report's tables of averages and of tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchx_prof.analysis.units import duration, plural, shortened
from torchx_prof.report.render.console import TABLE_TITLES, kernel_label, table

if TYPE_CHECKING:
    from rich.console import RenderableType

    from torchx_prof.analysis.job.averages import JobAverage
    from torchx_prof.report.model import ReportModel


def averages_table(report: ReportModel, name: str, limit: int, full: bool) -> RenderableType:
    rows = report.averages[name]
    if name == "operators":
        rows = sorted(rows, key=lambda row: -(row.self_ns or 0))
    columns = {
        "per step": "per_step_ns",
        "total": "total_ns",
        "self": "self_ns",
        "on GPU": "gpu_ns",
        "mean": "mean_ns",
    }
    columns |= {"min": "min_ns", "max": "max_ns"} if full else {}
    if not full and name == "ranges":
        del columns["self"]
    if not full and name == "operators" and report.job.marked:
        del columns["total"]
    columns = {
        heading: field
        for heading, field in columns.items()
        if any(getattr(r, field) is not None for r in rows)
    }
    with_spread = len(report.job.steady) > 1

    def cells(row: JobAverage) -> list[str]:
        figures = [duration(getattr(row, field) or 0) for field in columns.values()]
        spread = [f"{duration(row.max_rank_ns)} on {row.max_rank}"] * with_spread
        return [kernel_label(row.name), f"{row.count:,}", *figures, *spread]

    title = TABLE_TITLES[name] + (f" (top {limit} of {len(rows):,})" if len(rows) > limit else "")
    return table([title, "count", *columns, *["highest rank"] * with_spread], map(cells, rows[:limit]))


def tensor_table(rows: list[dict[str, Any]], limit: int) -> RenderableType:
    """Tensors with NaN or infinity come first, earliest first; then the last step."""
    statistics = [name for name in rows[0] if name not in ("step", "layer", "tensor", "count")]
    shown = rows
    if len(rows) > limit:
        broken = [row for row in rows if row.get("non_finite")]
        shown = (broken + [r for r in rows if r["step"] == rows[-1]["step"] and not r.get("non_finite")])[
            :limit
        ]
    title = "Tensor" + (f" ({len(shown)} of {plural(len(rows), 'row')})" if len(shown) < len(rows) else "")

    def cells(row: dict[str, Any]) -> list[str]:
        figures = ("-" if row.get(name) is None else f"{row[name]:.4g}" for name in statistics)
        return [f"{row['layer']} {row['tensor']}", str(row["step"]), *figures]

    return table([title, "step", *statistics], map(cells, shown))


def non_finite_line(rows: list[dict[str, Any]]) -> str | None:
    broken = [row for row in rows if row.get("non_finite")]
    if not broken:
        return None
    first = broken[0]
    text = f"NaN or infinity: first in step {first['step']}, in {first['non_finite']:,} of the "
    text += f"{first['count']:,} values of the {first['tensor']} of `{shortened(first['layer'])}`."
    more = f" Also in {plural(len(broken) - 1, 'more tensor')}, up to step {broken[-1]['step']}."
    return text + more * (len(broken) > 1)
