"""The page's timeline: the ranks in focus, read from their traces again, since a summary has no events."""

from __future__ import annotations

import os
import shlex
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchx_prof.analysis.steps import median
from torchx_prof.analysis.units import size
from torchx_prof.report.load.trace_file import read_traces
from torchx_prof.report.render.page.focus import Focus, step_id, step_order
from torchx_prof.report.render.page.lanes import KINDS, Scene, TraceLanes, summary_scene
from torchx_prof.report.render.page.scene_json import event_count, scene_json
from torchx_prof.traces.model import Numbering, Unreadable

if TYPE_CHECKING:
    from torchx_prof.analysis.job.rank_step import RankStep, StepKey
    from torchx_prof.report.model import ReportModel
    from torchx_prof.summary.model import WindowSummary

MAX_EVENTS = 100_000
_MAX_STEPS = 24
_MAX_LISTED_PATHS = 4


class Timeline:
    def __init__(self, report: ReportModel, focus: Focus, trace_bytes: int, export_s: float | None) -> None:
        """It reads traces of up to `trace_bytes` in all, and gives nsys `export_s` to export one."""
        self._report, self._focus = report, focus
        self._bytes_left, self._limit, self._export_s = trace_bytes, trace_bytes, export_s
        self._scenes: dict[StepKey, dict[int, Scene]] = {key: {} for key in focus.steps}
        steps = report.job.steps
        rank_of = {steps[r][key].window: r for key in focus.steps for r in focus.ranks if key in steps[r]}
        by_files: dict[tuple[str, ...], dict[WindowSummary, int]] = defaultdict(dict)
        for window, rank in rank_of.items():
            by_files[tuple(report.loaded.sources.get(window, ()))][window] = rank
            # The window's other steps cost no more reading, so they come too while there is room.
            for key, step in steps[rank].items():
                if step.window is window and len(self._scenes) < _MAX_STEPS:
                    self._scenes.setdefault(key, {})
        for files, windows in by_files.items():
            self._read(files, windows)

    def _read(self, files: tuple[str, ...], windows: dict[WindowSummary, int]) -> None:
        loaded, because = self._report.loaded, "the run has no trace file for it"
        for file in map(Path, files):
            if not windows:
                break
            try:
                if (length := os.path.getsize(file)) > self._bytes_left:
                    because = f"its trace would take this page past the {size(self._limit)} that it may read"
                    continue
                self._bytes_left -= length
                traces = read_traces(file, loaded.nsys, export_s=self._export_s)
            except (Unreadable, OSError) as error:
                because = f"{file.name} cannot be read: {getattr(error, 'strerror', None) or error}"
                continue
            for trace in traces:
                for window in [window for window in windows if window.pid == trace.pid and len(trace)]:
                    lanes, rank = TraceLanes(trace, loaded.comm_kernels), windows.pop(window)
                    for key, step in self._steps_in(window, rank):
                        self._scenes[key][rank] = lanes.scene(step)
        for window, rank in windows.items():
            for key, step in self._steps_in(window, rank):
                self._scenes[key][rank] = summary_scene(step, because)

    def _steps_in(self, window: WindowSummary, rank: int) -> list[tuple[StepKey, RankStep]]:
        steps = self._report.job.steps[rank]
        return [(key, steps[key]) for key in self._scenes if key in steps and steps[key].window is window]

    def data(self, cut: int) -> dict[str, Any] | None:
        if not any(
            scene.lanes or scene.busy for scenes in self._scenes.values() for scene in scenes.values()
        ):
            return None
        focus, names = self._focus, Numbering()
        counts = {(key, rank): event_count(s) for key, ss in self._scenes.items() for rank, s in ss.items()}
        rooms = _shared_out(
            {cell: n for cell, n in counts.items() if cell[0] in focus.steps}, MAX_EVENTS // cut
        )
        spare = MAX_EVENTS // cut - sum(rooms.values())
        for key, scenes in self._scenes.items():
            if key not in focus.steps and (needed := sum(counts[key, rank] for rank in scenes)) <= spare:
                rooms |= {(key, rank): counts[key, rank] for rank in scenes}
                spare -= needed
        steps = []
        for key in sorted({key for key, _ in rooms}, key=step_order):
            starts, basis = self._starts(key)
            scenes = self._scenes[key]
            ranks = {r: {"start": starts[r], **scene_json(scenes[r], rooms[key, r], names)} for r in scenes}
            why = focus.steps.get(key, None if key in focus.step_ns else "distorted by the profiler")
            steps.append({"id": step_id(key), "number": key[0], "why": why, "basis": basis, "ranks": ranks})
        return {
            "steps": steps,
            "names": [[name, KINDS[kind], stream] for name, kind, stream in names],
            "ranks": sorted(focus.ranks),
            "opening": {"step": step_id(next(iter(focus.steps))), "ranks": focus.ranks_for(None)},
            "command": self._command(),
        }

    def _starts(self, key: StepKey) -> tuple[dict[int, int], str]:
        clocks = self._report.clocks
        steps = {rank: self._report.job.steps[rank][key] for rank in self._scenes[key]}
        starts = {rank: clocks.origin_ns(step.window) + step.span.start_ns for rank, step in steps.items()}
        earliest = min(starts.values())
        if max(starts.values()) - earliest > 2 * median(step.duration_ns for step in steps.values()):
            return dict.fromkeys(starts, 0), "step starts"
        return {rank: start - earliest for rank, start in starts.items()}, clocks.basis

    def _command(self) -> str:
        """The page's script adds the ranks and steps."""
        loaded = self._report.loaded
        paths = loaded.paths if 0 < len(loaded.paths) <= _MAX_LISTED_PATHS else ["PATHS"]
        options = {
            "--attempt": loaded.attempt if loaded.attempt or loaded.attempt_notes else None,
            "--window": loaded.window,
            "--step-range": loaded.step_range and loaded.step_range.pattern,
            "--comm-kernels": loaded.comm_kernels and loaded.comm_kernels.pattern,
        }
        flags = [f"{flag}={value}" for flag, value in options.items() if value is not None]
        return shlex.join(["torchx-prof", "timeline", *paths, *flags, "-o", "timeline.json.gz"])


def _shared_out(needs: dict[Any, int], room: int) -> dict[Any, int]:
    """In equal parts, and what one does not need goes to the others."""
    given = {}
    for number, cell in enumerate(sorted(needs, key=needs.__getitem__)):
        given[cell] = min(needs[cell], room // (len(needs) - number))
        room -= given[cell]
    return given
