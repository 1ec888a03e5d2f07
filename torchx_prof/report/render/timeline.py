"""Every rank's events in one file, on the corrected clock."""

from __future__ import annotations

import gzip
import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.intervals import locate
from torchx_prof.analysis.rank.launches import tie_to_calls
from torchx_prof.analysis.rank.margins import without_margins
from torchx_prof.analysis.steps import mark_names
from torchx_prof.analysis.units import number_list
from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.notation import NVTX_STEP
from torchx_prof.report.load.trace_file import read_traces
from torchx_prof.report.render.chrome_trace import ChromeTrace, nested_rows, rows_without_overlap
from torchx_prof.report.render.output import writing
from torchx_prof.traces.model import NONE, PROCESS_LANE, Communication, Events, GpuKind, Trace, Unreadable

if TYPE_CHECKING:
    from torchx_prof.analysis.job.model import Rank
    from torchx_prof.report.load.reading import Progress
    from torchx_prof.report.model import ReportModel
    from torchx_prof.summary.model import WindowSummary
    from torchx_prof.traces.model import Column

Selection = list[range] | None
_CATEGORIES = {
    GpuKind.KERNEL: "kernel",
    GpuKind.GRAPH: "graph",
    GpuKind.COPY: "gpu_memcpy",
    GpuKind.MEMSET: "gpu_memset",
}


@dataclass
class Written:
    events: int
    warnings: list[str]


@dataclass
class _Part:
    """The chosen steps of one window."""

    rank: Rank
    number: int
    window: WindowSummary
    positions: list[int]
    filtered: bool
    shift: int = 0  # from the window's clock to the file's

    @property
    def first_ns(self) -> int:
        return self.window.steps[self.positions[0]].start_ns if self.filtered else self.window.first_ns

    def steps(self) -> Events:
        steps = [self.window.steps[position] for position in self.positions]
        return _events(
            [step.start_ns for step in steps], [step.duration_ns for step in steps], range(len(steps))
        )

    def holds(self, times: Column) -> Column:
        steps = self.steps()
        return locate(steps.start, steps.end, times) >= 0 if self.filtered else np.ones(len(times), bool)

    def moved(self, events: Events) -> Events:
        start = np.maximum(events.start + self.shift, 0)
        return replace(events, start=start, end=np.maximum(events.end + self.shift, start))


def write_timeline(
    report: ReportModel,
    path: Path,
    ranks: Selection,
    steps: Selection,
    nsys: str | None,
    progress: Progress | None,
) -> Written:
    parts = _choose(report, ranks, steps)
    zero = min(report.clocks.origin_ns(part.window) + part.first_ns for part in parts)
    of_file: dict[Path, list[_Part]] = defaultdict(list)
    for part in parts:
        part.shift = report.clocks.origin_ns(part.window) - zero
        for file in map(Path, report.loaded.sources[part.window]):
            of_file[file].append(part)
    inputs: list[str | Path] = [*of_file, *(file for rank in report.job.ranks for file in rank.files)]
    undrawn, why = {part.window: part for part in parts}, "they have no trace files"
    with (
        writing(path, inputs) as draft,
        gzip.open(draft, "wt", 1) if path.suffix == ".gz" else draft.open("w") as out,
    ):
        chrome = ChromeTrace(out)
        for rank in {part.number: part.rank for part in parts}.values():
            chrome.process(rank.rank or 0, " ".join(filter(None, [f"rank {rank.rank}", rank.host])))
        for part in parts:
            _write_summary(chrome, part)
        flows = itertools.count(1)
        for done, (file, users) in enumerate(of_file.items()):
            if progress:
                progress(done, len(of_file))
            try:
                traces = without_margins(read_traces(file, nsys))
            except (Unreadable, OSError) as error:
                why = f"{file.name}: {getattr(error, 'strerror', None) or error}"
                continue
            for trace, part in itertools.product(traces, users):
                if trace.pid == part.window.pid and part.window in undrawn:
                    del undrawn[part.window]
                    _write_trace(chrome, part, trace, next(flows))
        for part in undrawn.values():
            _write_collectives(chrome, part)
        chrome.close()
    who = number_list("Rank", (part.number for part in undrawn.values()))
    return Written(
        chrome.events, [f"{who}: only steps and collectives, from summaries ({why})"] if undrawn else []
    )


def _choose(report: ReportModel, ranks: Selection, steps: Selection) -> list[_Part]:
    def chosen(number: int | None, selection: Selection) -> bool:
        return selection is None or (number is not None and any(number in part for part in selection))

    if not report.job.steps:
        raise RunFailed(f"no rank has any events. {' '.join(report.problems()[:1])}")
    windows = [(rank, w) for rank in report.job.ranks if chosen(rank.rank, ranks) for w in rank.windows]
    if not windows:
        raise BadInput(
            f"--ranks names no rank with events. Choose among {number_list('rank', report.job.steps)}."
        )
    parts = [
        _Part(rank, rank.rank or 0, window, positions, steps is not None)
        for rank, window in windows
        if (positions := [n for n, step in enumerate(window.steps) if chosen(step.step, steps)])
    ]
    if not parts:
        numbers = [step.step for _, window in windows for step in window.steps if step.step is not None]
        fix = (
            f"Choose among {number_list('step', numbers)}"
            if numbers
            else "There are no step marks; leave it out"
        )
        raise BadInput(f"--steps names no recorded step. {fix}.")
    return parts


def _events(start: list[int], duration: list[int], names: range | list[int]) -> Events:
    begin, none = np.array(start, np.int64), np.full(len(start), NONE)
    return Events(begin, begin + np.array(duration, np.int64), np.array(names, np.int64), none, none)


def _write_summary(chrome: ChromeTrace, part: _Part) -> None:
    window = part.window
    numbers = [window.steps[position].step for position in part.positions]
    if numbers != [None]:
        chrome.slices(
            part.number, "steps", "step", part.moved(part.steps()), [f"{NVTX_STEP}{n}" for n in numbers]
        )
    first, last = window.first_ns, window.steps[-1].start_ns + window.steps[-1].duration_ns
    for metrics in part.rank.metrics:
        for name, values in metrics.series.items():
            offsets = np.linspace(0, metrics.end_ns - metrics.start_ns, len(values), endpoint=False)
            times = offsets.astype(np.int64) + (metrics.start_ns - window.origin_ns)
            shown = (part.holds(times) & (times >= first) & (times <= last)).tolist()
            points = zip((times + part.shift).tolist(), values, shown, strict=True)
            label = f"GPU {metrics.device} {name}"
            chrome.counter(
                part.number, label, ((t, v) for t, v, inside in points if inside and v is not None)
            )


def _write_collectives(chrome: ChromeTrace, part: _Part) -> None:
    positions = set(part.positions)
    series = [calls for calls in part.window.collectives if calls.step_index in positions]
    events = Events.join(
        [_events(c.start_ns, c.duration_ns, [n] * len(c.start_ns)) for n, c in enumerate(series)]
    )
    _write_rows(chrome, part, "collectives", "kernel", events, [calls.operation for calls in series])


def _write_rows(
    chrome: ChromeTrace,
    part: _Part,
    track: str,
    category: str,
    events: Events,
    names: list[str],
    nest: bool = False,
) -> None:
    for number, row in enumerate(nested_rows(events) if nest else rows_without_overlap(events)):
        chrome.slices(
            part.number, f"{track} ({number + 1})" if number else track, category, part.moved(row), names
        )


def _write_marks(chrome: ChromeTrace, part: _Part, trace: Trace) -> None:
    def shown(events: Events) -> Events:
        # A program's outer frames and long phases begin before the chosen steps do.
        steps = part.steps()
        following = np.searchsorted(steps.end, events.start, "right").clip(max=len(steps) - 1)
        inside = (events.start < steps.end[following]) & (events.end > steps.start[following])
        return events.take(inside) if part.filtered else events

    _write_rows(chrome, part, "phases", "phase", shown(trace.phases), trace.names, nest=True)
    lanes = sorted(set(trace.sources.lane.tolist()))
    for lane in lanes:
        track = "source lines" if len(lanes) == 1 else f"source lines of thread {lane}"
        own = shown(trace.sources.take(trace.sources.lane == lane))
        _write_rows(chrome, part, track, "source", own, trace.names, nest=True)
    calls = replace(trace.host_collectives, name=trace.host_collectives.collective)
    labels = [" + ".join(map(call_label, served)) for served in trace.collectives]
    _write_rows(chrome, part, "host communication", "communication", shown(calls), labels)
    _write_rows(chrome, part, "waits for communication", "wait", shown(trace.waits), trace.names, nest=True)


def call_label(call: Communication) -> str:
    if call.peer is None:
        return call.operation
    return f"{call.operation} {'from' if call.operation == 'recv' else 'to'} rank {call.peer}"


def _write_trace(chrome: ChromeTrace, part: _Part, trace: Trace, serial: int) -> None:
    _write_marks(chrome, part, trace)
    gpu = tie_to_calls(trace.gpu, trace.calls)
    gpu = gpu.take(part.holds(gpu.launch))
    # Arrows need ids that no other rank or window uses, and only calls that launched something get one.
    gpu.correlation = np.where(gpu.thread != NONE, gpu.correlation & 0xFFFFFFFF | serial << 32, NONE)
    ties = trace.calls.correlation & 0xFFFFFFFF | serial << 32
    calls = replace(trace.calls, correlation=np.where(np.isin(ties, gpu.correlation), ties, NONE))
    is_mark = mark_names(trace)
    for category, table in (
        ("user_annotation", trace.ranges),
        ("cpu_op", trace.operators),
        ("cuda_runtime", calls),
    ):
        events = table.take(part.holds(table.start) & ~is_mark[table.name])
        events = events.take(np.lexsort((-events.end, events.start)))
        for lane in sorted(set(events.lane.tolist())):
            own = events.take(events.lane == lane)
            if lane == PROCESS_LANE:
                _write_rows(chrome, part, "ranges", category, own, trace.names)
            else:
                flow = "out" if table is calls else ""
                chrome.slices(part.number, f"thread {lane}", category, part.moved(own), trace.names, flow)
    for device, stream in sorted(set(zip(gpu.device.tolist(), gpu.lane.tolist(), strict=True))):
        for number, row in enumerate(
            rows_without_overlap(gpu.take((gpu.device == device) & (gpu.lane == stream)))
        ):
            track = f"GPU {device} stream {stream}" + (f" ({number + 1})" if number else "")
            for kind, category in _CATEGORIES.items():
                chrome.slices(
                    part.number, track, category, part.moved(row.take(row.kind == kind)), trace.names, "in"
                )
