"""What `report --json` and `diff --json` print. docs/report-json.md describes the keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import structs

from torchx_prof.analysis.job.tables import rank_entries
from torchx_prof.report.model import BREAKDOWN, ReportModel

if TYPE_CHECKING:
    from torchx_prof.report.comparison import Comparison

FORMAT = 1
_RANK_TABLES = ("steps", "averages")


def report_document(report: ReportModel, brief: bool = False) -> dict[str, Any]:
    return _document(report, list(_rank_entries(report, brief)) if brief else report.ranks)


def report_pieces(report: ReportModel, brief: bool = False) -> Iterator[bytes]:
    """The document's JSON, with one rank's tables in memory at a time."""
    separator = b"{"
    for key, value in _document(report, []).items():
        yield separator + encode_json(key) + b":"
        separator = b","
        if key != "ranks":
            yield encode_json(value)
            continue
        yield b"["
        for number, entry in enumerate(_rank_entries(report, brief)):
            yield b"," * bool(number) + encode_json(entry)
        yield b"]"
    yield b"}"


def _rank_entries(report: ReportModel, brief: bool) -> Iterator[object]:
    for rank in report.job.ranks:
        for entry in rank_entries(report.job, rank, tables=not brief):
            yield (
                {k: v for k, v in structs.asdict(entry).items() if k not in _RANK_TABLES} if brief else entry
            )


def _document(report: ReportModel, ranks: Sequence[object]) -> dict[str, Any]:
    step = report.typical_step
    return {
        "format": FORMAT,
        "name": report.name,
        "attempt": report.loaded.attempt,
        "run": report.loaded.facts,
        "complete": report.complete,
        "running": report.loaded.running,
        "verdict": report.verdict,
        "stragglers": report.stragglers,
        "findings": report.findings,
        "notes": report.notes,
        "job": {
            "step_ns": report.step_ns,
            "mean_step_ns": report.mean_step_ns,
            "replayed_step_ns": report.replayed_step_ns,
            "phases": report.phases,
            "compute": report.compute,
            "memory": report.memory,
            **{name: getattr(step, name) if report.job.marked else None for name in BREAKDOWN},
            "steps_used": report.steps_used,
            "steps_left_out": report.steps_left_out,
            "averages": report.averages,
        },
        "windows": report.windows,
        "collectives": report.collectives,
        "history": report.history,
        "hang": report.hang,
        "failure": report.failure,
        "pauses": report.pauses,
        "ranks": ranks,
        "tensor_stats": report.tensor_stats,
    }


def diff_document(comparison: Comparison, limit_pct: float | None) -> dict[str, Any]:
    sides = {
        side: {
            "name": r.name,
            "complete": r.complete,
            "step_ns": r.step_ns,
            "mean_step_ns": r.mean_step_ns,
            "verdict": r.verdict,
            "run": r.loaded.facts,
        }
        for side, r in (("before", comparison.before), ("after", comparison.after))
    }
    return {
        "format": FORMAT,
        "verdict": comparison.verdict,
        "fail_above_pct": limit_pct,
        "failed": limit_pct is not None and comparison.exceeds(limit_pct),
        "notes": comparison.notes,
        **sides,
        "differences": comparison.differences,
        "step": comparison.step,
        "mean_step": comparison.mean_step,
        "breakdown": comparison.breakdown,
        "phases": comparison.phases,
        "averages": comparison.averages,
    }


def encode_json(document: object) -> bytes:
    """ASCII only, so that no name in it can drive a terminal."""
    try:
        data = msgspec.json.encode(document)
        if data.isascii() and b"\x7f" not in data:
            return data
    except UnicodeEncodeError:
        pass  # a file name that is not UTF-8
    import json

    return json.dumps(msgspec.to_builtins(document), separators=(",", ":")).encode()
