"""The summary that a node stores for each trace: gzipped JSON with a format version."""

from __future__ import annotations

import gzip
import zlib
from pathlib import Path

import msgspec

from torchx_prof.summary.model import WindowSummary
from torchx_prof.traces.model import Unreadable

FORMAT = 1
# The first bytes of the JSON, by which a summary is told from a trace.
OPENING = b'{"kind":"torchx_prof.summary"'


class _Header(msgspec.Struct):
    format: int


class Summary(msgspec.Struct, tag_field="kind", tag="torchx_prof.summary"):
    format: int
    rank: int
    host: str
    processes: list[WindowSummary]


def encode(rank: int, host: str, processes: list[WindowSummary]) -> bytes:
    return gzip.compress(msgspec.json.encode(Summary(FORMAT, rank, host, processes)), 6, mtime=0)


def read(path: Path) -> Summary:
    try:
        data = gzip.decompress(path.read_bytes())
        version = msgspec.json.decode(data, type=_Header).format
        if version > FORMAT:
            raise Unreadable(f"it has format {version}, and this release reads {FORMAT}; upgrade torchx_prof")
        summary = msgspec.json.decode(data, type=Summary)
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Unreadable(f"the summary is damaged ({error}); copy it again") from None
    if not summary.processes or not all(map(_is_consistent, summary.processes)):
        raise Unreadable("the summary's tables do not fit its steps; copy it again")
    return summary


def _is_consistent(window: WindowSummary) -> bool:
    count = len(window.steps)
    per_step = [
        *window.range_ns.values(),
        *window.before_range_ns.values(),
        *(d.costs for d in window.devices),
    ]
    return (
        bool(count) == bool(window.devices) == bool(window.event_count)
        and all(len(column) == count for column in per_step)  # type: ignore[arg-type]
        and all(
            0 <= c.step_index < count and len(c.start_ns) == len(c.duration_ns) > 0
            for c in window.collectives
        )
        and (window.sketch is None or 0 <= window.sketch.step_index < count)
    )
