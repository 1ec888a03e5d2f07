"""Reduces a trace to its summary, on the node that recorded it."""

from __future__ import annotations

from pathlib import Path

from torchx_prof.analysis.rank.summarise import summarise
from torchx_prof.errors import BadInput
from torchx_prof.report.load.trace_file import read_traces
from torchx_prof.rundir.atomic import replacing
from torchx_prof.summary import file as summary_file
from torchx_prof.traces.model import Unreadable


def write_summary(trace: Path, out: Path, *, rank: int, host: str, steps: list[int] | None) -> None:
    """`steps` are those that finished; None keeps every step mark that has an end."""
    try:
        processes = summarise(read_traces(trace), steps)
    except (Unreadable, OSError) as error:
        raise BadInput(f"{trace} cannot be read: {error}") from None
    with replacing(out) as draft:
        draft.write_bytes(summary_file.encode(rank, host, processes))
