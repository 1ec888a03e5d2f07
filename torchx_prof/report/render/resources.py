"""What the text and the page both say of compute, memory and bandwidth."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from torchx_prof.analysis.units import duration, plural, size
from torchx_prof.report.render.bandwidth import bandwidth_section

if TYPE_CHECKING:
    from torchx_prof.analysis.compute.roofline import RooflineEntry
    from torchx_prof.analysis.compute.utilisation import Compute
    from torchx_prof.analysis.job.memory import FullestRank
    from torchx_prof.report.model import ReportModel

_HOLDERS = 3
_LEAST_HOLDER_SHARE = 0.01
_UNCOUNTED_PCT = 5


class Section(NamedTuple):
    """A table of plain text, whose first column holds names."""

    headings: list[str]
    rows: list[list[str]]
    remarks: list[str]


def resource_lines(report: ReportModel, full: bool) -> list[str]:
    tells_much = report.memory and report.memory.peak_allocated_bytes is not None
    return compute_lines(report) + (memory_lines(report) if full or tells_much else [])


def resource_sections(report: ReportModel, limit: int, full: bool) -> list[Section]:
    collectives = collective_section(report, limit)
    return [collectives] * bool(collectives.rows) + roofline_sections(report, limit, full)


def compute_lines(report: ReportModel) -> list[str]:
    return _compute_lines(report.compute, report.job.has_gpu) if report.compute else []


def memory_lines(report: ReportModel) -> list[str]:
    return _memory_lines(report.memory, len(report.job.steps) > 1) if report.memory else []


def collective_section(report: ReportModel, limit: int) -> Section:
    return Section(*bandwidth_section(report.collectives, limit))


def roofline_sections(report: ReportModel, limit: int, full: bool) -> list[Section]:
    if not (compute := report.compute):
        return []
    sections = [_rooflines("Matrix operator", compute.operators, limit)] * full
    sections.append(_rooflines("Shape", compute.shapes, limit))
    return [section for section in sections if section.rows]


def _compute_lines(compute: Compute, has_gpu: bool) -> list[str]:
    if compute.tflops_per_gpu is None:
        return ["MFU needs the step's length, and no window has step marks."] * (compute.basis == "model")
    most = "" if compute.exact else "at most "
    speed = f"{compute.tflops_per_gpu:g} TFLOP/s a {'GPU' if has_gpu else 'rank'}"
    peak = f"{compute.peak_tflops or 0:g}" + (f" in {compute.dtype}" if compute.dtype else "")
    if compute.utilisation_pct is None:
        kind = " in ".join(filter(None, [compute.gpu or "this hardware", compute.dtype]))
        text = f"{speed}. For its share of the peak, give `peak_tflops`: that of {kind} is not known."
    elif compute.basis == "model":
        text = f"MFU {compute.utilisation_pct:.1f}%, which is {speed} of a peak of {peak}."
    else:
        text = f"{speed}, {compute.utilisation_pct:.1f}% of a peak of {peak}."
    if compute.basis == "operators":
        text = f"{most}{text} Counted from shapes, with any recomputation; for MFU, give `model_flops`."
    elif compute.operator_tflops_per_gpu:
        text += f" With any recomputation, its operators do {most}{compute.operator_tflops_per_gpu:g}."
    lines = [f"Compute: {text}"]
    if (compute.utilisation_pct or 0) > 100:
        lines.append(
            "  No GPU exceeds its peak. Check `peak_tflops`, and that `model_flops` is one step's on "
            f"all {plural(compute.gpus, 'GPU')} together."
        )
    if (compute.uncounted_pct or 0) >= _UNCOUNTED_PCT:
        lines.append(
            f"  The count lacks {compute.uncounted_pct:.0f}% of the matrix kernels' time, which no operator "
            "with a formula launched, as in CUDA graphs and extensions."
        )
    if not compute.exact:
        lines.append(
            "  The trace does not say whether attention is causal or a gradient is skipped, so rows with "
            "`<` count them in full. backend=torch records both."
        )
    return lines


def _memory_lines(memory: FullestRank, several: bool) -> list[str]:
    who = f"rank {memory.rank}" + (f" on {memory.host}" if memory.host else "")
    if memory.peak_allocated_bytes is None:
        return [
            f"Memory: {who} peaks at {size(memory.peak_rss_bytes or 0)} resident{', the most' * several}."
        ]
    text = f"{size(memory.peak_allocated_bytes)} allocated"
    text += f" and {size(memory.peak_reserved_bytes)} reserved" if memory.peak_reserved_bytes else ""
    text += " on the host" if memory.device is None else ""
    moment = [f"`{memory.phase}`"] * bool(memory.phase) + [f"step {memory.step}"] * (memory.step is not None)
    text += f", in {' of '.join(moment)}" if moment else ""
    if memory.headroom_bytes is None:
        lines = [f"Memory: {who} peaks {'highest, ' * several}at {text}."]
    else:
        most = "at most " if memory.outside_bytes is None else ""
        left = f"{most}{size(memory.headroom_bytes)} of {size(memory.total_bytes or 0)} left"
        lines = [f"Memory: {who} {'is closest to its limit. It ' * several}peaks at {text}, with {left}."]
    if memory.holders is None:
        return [*lines, "  For the phase and the operators, record with backend=torch and `profile_memory`."]
    least = _LEAST_HOLDER_SHARE * memory.peak_allocated_bytes
    held = [f"{size(n)} from `{name}`" for name, n in memory.holders.items() if n >= least][:_HOLDERS]
    held += [f"{size(memory.earlier_bytes)} from before the window"] if memory.earlier_bytes else []
    return [*lines, f"  Held then: {', '.join(held)}."] if held else lines


def _rooflines(title: str, entries: list[RooflineEntry], limit: int) -> Section:
    judged = any(entry.roofline_pct is not None for entry in entries)

    def cells(entry: RooflineEntry) -> list[str]:
        most = "" if entry.exact else "<"
        name = " ".join(filter(None, [entry.operator.removeprefix("aten::"), entry.shapes]))
        share = "-" if entry.roofline_pct is None else f"{most}{entry.roofline_pct:.0f}%"
        lost = "-" if entry.lost_ns_per_step is None else duration(entry.lost_ns_per_step)
        return [
            name.replace("_scaled_dot_product_", ""),
            entry.dtype or "-",
            duration(entry.time_ns // entry.count),
            f"{most}{entry.tflops:.3g}" if entry.tflops < 100 else f"{most}{entry.tflops:.0f}",
            *[share, lost] * judged,
        ]

    title += f" (top {limit} of {len(entries):,})" if len(entries) > limit else ""
    headings = [title, "type", "mean", "TFLOP/s", *["of roofline", "lost a step"] * judged]
    return Section(headings, [cells(entry) for entry in entries[:limit]], [])
