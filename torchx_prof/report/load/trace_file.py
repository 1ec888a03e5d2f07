"""Opens one file of any kind that the report reads. Its first bytes tell the kind, not its name."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchx_prof.analysis.rank.margins import without_margins
from torchx_prof.analysis.rank.step_ranges import longest_ranges, with_step_ranges
from torchx_prof.analysis.rank.summarise import summarise
from torchx_prof.analysis.units import plural
from torchx_prof.errors import RunFailed
from torchx_prof.summary import file as summary_file
from torchx_prof.summary.model import WindowSummary
from torchx_prof.traces.chunks import Chunks
from torchx_prof.traces.model import Trace, Unreadable

_SQLITE_MAGIC = b"SQLite format 3\0"
_OPENING_BYTES = 64
_RANGES_TO_OFFER = 6
_NSYS_MAGIC = b"NVIDIA Tegra Profiler Report"


@dataclass(frozen=True)
class ReadOptions:
    nsys: str | None = None
    comm_kernels: re.Pattern[str] | None = None
    step_range: re.Pattern[str] | None = None
    jobs: int = 1  # the processes that may share one file

    @property
    def needs_traces(self) -> list[str]:
        """The options that a stored summary cannot follow."""
        flags = {"--comm-kernels": self.comm_kernels, "--step-range": self.step_range}
        return [flag for flag, pattern in flags.items() if pattern]


@dataclass
class Reading:
    """What came of one file: its processes, or the reason why it gave none."""

    path: Path
    windows: list[WindowSummary] = field(default_factory=list)
    status: str = "complete"
    reason: str | None = None
    is_summary: bool = False
    notes: list[str] = field(default_factory=list)
    range_names: list[str] = field(default_factory=list)  # to choose from, for `step_range`


def opening_of(path: Path) -> bytes:
    chunks, opening = Chunks(path, 4096), b""
    for chunk in chunks:
        opening += chunk
        if len(opening) >= _OPENING_BYTES:
            return opening
    if chunks.damage:
        raise Unreadable(chunks.damage)
    return opening


def read_traces(
    path: Path, nsys: str | None = None, jobs: int = 1, export_s: float | None = None
) -> list[Trace]:
    """`export_s` is how long nsys may take to export a report."""
    # Each reader is imported on use: a report should not wait for one that it does not need.
    opening = opening_of(path)
    if opening.startswith(_SQLITE_MAGIC):
        from torchx_prof.traces.nsys import read_nsys

        return read_nsys(path)
    if opening.startswith(_NSYS_MAGIC):
        return _read_nsys_report(path, nsys, export_s)
    if opening.decode(json.detect_encoding(opening), "ignore").lstrip()[:1] in ("{", "["):
        from torchx_prof.traces.kineto import read_kineto

        return read_kineto(path, jobs)
    if path.suffix == ".qdstrm":
        raise Unreadable("it is nsys's raw stream; convert it with QdstrmImporter first")
    raise Unreadable("it is not an .nsys-rep file, an nsys SQLite export or a torch.profiler trace")


def _read_nsys_report(path: Path, nsys: str | None, export_s: float | None) -> list[Trace]:
    import tempfile

    from torchx_prof.nsys.program import export_sqlite, find_nsys
    from torchx_prof.traces.nsys import read_nsys

    program = find_nsys(nsys)
    if program is None:
        raise Unreadable("reading it needs nsys, which was not found; give --nsys PATH, or an SQLite export")
    with tempfile.TemporaryDirectory(prefix="torchx-prof-") as folder:
        database = Path(folder, "export.sqlite")
        try:
            export_sqlite(program, path, database, export_s)
        except RunFailed as error:
            raise Unreadable(
                f"it is damaged, or it needs a newer nsys, which --nsys can name ({error})"
            ) from None
        return read_nsys(database)


def _summarise_traces(reading: Reading, finished: list[int] | None, options: ReadOptions) -> None:
    traces = read_traces(reading.path, options.nsys, options.jobs)
    reading.notes = list(traces[0].caveats)
    if options.step_range:
        # The margins and the finished steps are known by the marks that are about to go.
        traces = [replace(trace, has_margins=False) for trace in without_margins(traces, finished)]
        reading.range_names, finished = longest_ranges(traces, _RANGES_TO_OFFER), None
        traces = [with_step_ranges(trace, options.step_range) for trace in traces]
    reading.windows = summarise(traces, finished, options.comm_kernels)
    if traces[0].source == "kineto" and len(reading.windows) > 1:
        reading.notes.append(
            f"{reading.path.name} is a merged trace: each of its processes counts as a rank."
        )


def read_summary(path: Path) -> list[WindowSummary]:
    summary = summary_file.read(path)
    for window in summary.processes:
        window.host = summary.host
        # nsys knows only the environment that it was started in; Kineto asks the process.
        if window.source == "nsys" or window.rank is None:
            window.rank = summary.rank
    return summary.processes


def read_file(path: Path, finished: list[int] | None, options: ReadOptions) -> Reading:
    reading = Reading(path)
    try:
        if path.stat().st_size == 0:
            return Reading(path, [], "empty", f"{path.name} has no bytes")
        reading.is_summary = opening_of(path).startswith(summary_file.OPENING)
        if reading.is_summary:
            reading.windows = read_summary(path)
        else:
            _summarise_traces(reading, finished, options)
    except FileNotFoundError:
        return Reading(path, [], "missing", f"{path.name} is not there")
    except (Unreadable, OSError) as error:
        return Reading(path, [], "unreadable", f"{path.name}: {getattr(error, 'strerror', None) or error}")
    has_events = any(window.event_count for window in reading.windows)
    if cut := reading.windows[0].cut_short:
        reading.status, reading.reason = "partial" if has_events else "unreadable", f"{path.name}: {cut}"
    elif not has_events and (dropped := reading.windows[0].dropped_events):
        reason = f"{plural(dropped, 'event')} with values that cannot be read, and no others"
        reading.status, reading.reason = "unreadable", f"{path.name} holds {reason}"
    elif not has_events:
        reading.status, reading.reason = "empty", f"{path.name} holds no events"
    return reading
