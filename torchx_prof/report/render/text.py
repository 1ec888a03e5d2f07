"""The report as text: the verdict first, and one screen however much there is to say."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType
from rich.text import Text

from torchx_prof.analysis.job.tables import gpu_metrics
from torchx_prof.analysis.units import duration
from torchx_prof.report.render.console import BLANK, TABLE_TITLES, plain, safe, table
from torchx_prof.report.render.rank_table import rank_table
from torchx_prof.report.render.resources import Section, resource_lines, resource_sections
from torchx_prof.report.render.screen import HEIGHT, Part, fitted, whole
from torchx_prof.report.render.sentences import (
    ending_lines,
    history_line,
    saving_words,
    step_line,
    window_lines,
)
from torchx_prof.report.render.text_tables import averages_table, non_finite_line, tensor_table

if TYPE_CHECKING:
    from torchx_prof.analysis.findings.finding import Finding
    from torchx_prof.report.model import ReportModel

DEFAULT_ROWS = 5
_FINDINGS = 3
_LINES = 3
_FEW_ROWS = 3
_FULL_ROWS = 20
# A rank's stack, with the heading of each group and one loader worker's stack.
_CULPRIT_LINES = 24
_CHILDREN = ("  loader worker ", "  child process ")
_TABLE_NAMES = {"graphs": "CUDA graphs", "cuda_calls": "CUDA calls"}
_SECTION_NAMES = {"Collective": "collectives", "Matrix": "matrix operators", "Shape": "shapes"}
# The tables that bear out a kind of finding.
_EVIDENCE = {
    "exposed_communication": ("collectives",),
    "slow_link": ("collectives",),
    "straggler": ("collectives", "ranges"),
    "input_stall": ("ranges", "operators"),
    "host_stall": ("ranges", "operators"),
    "synchronisation": ("operators", "ranges"),
    "launch_bound": ("operators", "kernels"),
    "idle_tensor_cores": ("shapes", "kernels"),
}
_METRICS = {
    "sm_active_pct": "SMs {:.1f}%",
    "tensor_active_pct": "tensor cores {:.1f}%",
    "dram_active_pct": "DRAM {:.1f}%",
    "nvlink_rx_pct": "NVLink in {:.1f}%",
    "nvlink_tx_pct": "NVLink out {:.1f}%",
    "nvlink_rx_gbps": "NVLink in {:.1f} GB/s",
    "nvlink_tx_gbps": "NVLink out {:.1f} GB/s",
    "gpu_util_pct": "busy {:.0f}%",
    "power_w": "{:.0f} W",
    "sm_clock_mhz": "{:.0f} MHz",
}


def as_plain_text(report: ReportModel) -> str:
    return plain(render(report))


def render(report: ReportModel, *, rows: int | None = None, full: bool = False) -> list[RenderableType]:
    """One screen, unless `rows` or `full` is given. `full` adds every finding, rank, note and table."""
    findings = len(report.findings) if full else min(len(report.findings), _FINDINGS)
    verdict = Part("findings", lambda n: _findings(report, n), max(findings, 1), least=1)
    non_finite = _sentences("tensors", [non_finite_line(report.tensor_stats)], "yellow", always=True)
    stacks = _stacks(ending_lines(report, full))
    scope = Part("scope", lambda _: [BLANK, safe(f"{report.name}: {report.scope}")], least=1)
    problems = _list("incomplete ranks", report.problems(), "yellow", full, least=1)
    notes = _list("notes", report.notes, "dim", full)
    windows = _list("windows", window_lines(report), "", full)
    steps = _sentences("step times", [history_line(report), step_line(report)])
    resources = _sentences("compute and memory", [*resource_lines(report, full)])
    metrics = _sentences("GPU metrics", [*_gpu_metrics(report, full)])
    ranks = Part("ranks", lambda _: [BLANK, rank_table(report, full)], most=int(bool(report.job.steady)))
    tables = list(_tables(report, rows, full)) if rows != 0 else []
    parts = [verdict, non_finite, stacks, scope, problems, notes, windows, steps, resources, metrics, ranks]
    if full or rows is not None:
        return whole(parts + tables)
    telling = _most_telling_first(report, tables, bool(non_finite.most))
    wishes = [(verdict, HEIGHT), (problems, HEIGHT), (stacks, _CULPRIT_LINES), (steps, HEIGHT), (notes, 1)]
    wishes += [(part, HEIGHT) for part in (windows, notes, resources, ranks, metrics, stacks)]
    wishes += [(part, count) for count in (_FEW_ROWS, HEIGHT) for part in telling]
    return fitted(parts + tables, wishes)


def _findings(report: ReportModel, count: int) -> Iterator[Text]:
    yield safe(report.verdict, "bold")
    for first in report.findings[:1]:
        yield safe(f"  {first.advice}", "dim")
        if first.saves_ns_per_step is not None:
            yield safe(f"  {_saving(report, first.saves_ns_per_step, first.lost_ns_per_step)}")
    for finding in report.findings[1:count]:
        yield safe(finding.text)
        yield safe(f"  {finding.advice}{saving_words(finding)}", "dim")
    if rest := report.findings[count:]:
        yield safe("Also: " + ", ".join(map(_in_brief, rest)))


def _saving(report: ReportModel, saves_ns: int, lost_ns: int) -> str:
    if saves_ns <= 0.01 * lost_ns:
        return "Fixing this alone saves nothing."
    in_all = report.job.steady and not report.job.marked
    return f"Fixing this alone saves {duration(saves_ns)} {'in all' if in_all else 'a step'}."


def _in_brief(finding: Finding) -> str:
    return finding.kind.replace("_", " ") + (
        f" {duration(finding.worth_ns)}" if finding.lost_ns_per_step else ""
    )


def _sentences(name: str, sentences: list[str | None], style: str = "", always: bool = False) -> Part:
    lines = [safe(sentence, style) for sentence in sentences if sentence]
    return Part(name, lambda count: lines[:count], len(lines), least=len(lines) * always)


def _list(name: str, lines: list[str], style: str, full: bool, least: int = 0) -> Part:
    def draw(count: int) -> Iterator[Text]:
        yield from (safe(line, style) for line in lines[:count])
        if count < len(lines):
            yield safe(f"... and {len(lines) - count:,} more; see --full", style)

    return Part(name, draw, len(lines) if full or len(lines) <= _LINES + 1 else _LINES, least)


def _stacks(lines: list[str]) -> Part:
    """With little room: each group's heading, then the culprits' stack, then the others'."""
    blocks, group, child = [], -1, 0
    for line in lines:
        if not line.startswith(" "):
            group, child = group + 1, 0
            blocks.append((0, 0, 0))
            continue
        child += line.startswith(_CHILDREN)
        of_child = line.startswith(("    ", *_CHILDREN))
        # One worker that is stuck tells as much as eight.
        blocks.append((1 + (of_child and child > 1), group, child * of_child))

    def draw(count: int) -> Iterator[Text]:
        """Whole stacks only, since a part of one would point at the wrong line."""
        ordered = sorted(blocks)
        kept = set(ordered[:count]) - set(ordered[count:]) | {ordered[0]}
        yield BLANK
        yield from (safe(line) for line, block in zip(lines, blocks, strict=True) if block in kept)

    return Part("stacks", draw, len(lines))


def _tables(report: ReportModel, rows: int | None, full: bool) -> Iterator[Part]:
    most = rows if rows is not None else _FULL_ROWS if full else DEFAULT_ROWS
    filled = [name for name in TABLE_TITLES if report.averages[name]]
    for name in filled if full else [name for name in filled if name not in ("cuda_calls", "copies")][:2]:
        yield _averages(report, name, most, full)
    sections = functools.cache(lambda limit: resource_sections(report, limit, full))
    limit = most if full or rows is not None else _FEW_ROWS
    for index in range(len(sections(limit))):
        yield _section(sections, index, limit)
    if tensors := report.tensor_stats:
        count = len(tensors) if full else min(most, len(tensors))
        yield Part("tensors", lambda n: [BLANK, tensor_table(tensors, n)], count)


def _averages(report: ReportModel, name: str, most: int, full: bool) -> Part:
    count = min(most, len(report.averages[name]))
    return Part(_TABLE_NAMES.get(name, name), lambda n: [BLANK, averages_table(report, name, n, full)], count)


def _section(sections: Callable[[int], list[Section]], index: int, limit: int) -> Part:
    def draw(count: int) -> Iterator[RenderableType]:
        section = sections(limit if count == len(longest.rows) else count)[index]
        yield from (BLANK, table(section.headings, section.rows))
        yield from (safe(remark, "dim") for remark in section.remarks)

    longest = sections(limit)[index]
    title = longest.headings[0].split()[0]
    return Part(_SECTION_NAMES.get(title, title), draw, len(longest.rows))


def _most_telling_first(report: ReportModel, tables: list[Part], non_finite: bool) -> list[Part]:
    """Tensors and shapes rank high because the user has asked to record them."""
    names = ["tensors"] * non_finite
    names += [name for finding in report.findings[:_FINDINGS] for name in _EVIDENCE.get(finding.kind, ())]
    names += ["tensors", "kernels", "shapes"]
    return sorted(tables, key=lambda part: [*names, part.name].index(part.name))


def _gpu_metrics(report: ReportModel, full: bool) -> Iterator[str]:
    groups: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for rank in report.job.ranks:
        for entry in gpu_metrics(rank) if rank.metrics else ():
            own = f"{rank.host or f'rank {rank.rank}'} GPU {entry['device']}, " if full else ""
            groups[own + entry["source"]].append(entry)
    for label, entries in groups.items():
        columns = {name: [e[name] for e in entries if e.get(name) is not None] for name in _METRICS}
        figures = ", ".join(
            _METRICS[name].format(fmean(values)) for name, values in columns.items() if values
        )
        count = f", mean of {len(entries):,} GPUs" if len(entries) > 1 else ""
        yield f"GPU metrics ({label}{count}): {figures}"
