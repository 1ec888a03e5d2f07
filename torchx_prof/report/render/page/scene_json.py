"""A scene as the page stores it, within a number of events. Kernels come first, then the longest events."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from torchx_prof.analysis.units import duration, percent, plural, shortened
from torchx_prof.report.render.page.lanes import Lane, Scene
from torchx_prof.traces.model import Numbering

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column

_GPU_SHARE = 0.75
_MAX_NAME = 1000


def event_count(scene: Scene) -> int:
    return sum(len(lane.start) for lane in scene.lanes)


def scene_json(scene: Scene, most: int, names: Numbering) -> dict[str, Any]:
    """`names` is the table that all scenes share."""
    gpu = [lane for lane in scene.lanes if lane.on_gpu]
    host = [lane for lane in scene.lanes if not lane.on_gpu]
    kernels, others = (sum(len(lane.start) for lane in lanes) for lanes in (gpu, host))
    gpu_room = min(kernels, max(int(_GPU_SHARE * most), most - others))
    lanes, notes, dropped, longest = [], [], 0, 0
    for lane, keep in zip(host, _longest(host, most - gpu_room), strict=True):
        if keep.any():
            lanes.append(_lane_json(lane, *_named(lane, np.flatnonzero(keep), names), whole=bool(keep.all())))
        dropped += int((~keep).sum())
        longest = max(longest, int((lane.end - lane.start)[~keep].max(initial=0)))
    if dropped:
        notes.append(f"{plural(dropped, 'host event')} of up to {duration(longest)} are left out")
    if gpu_room == kernels:
        lanes += [_lane_json(lane, *_named(lane, np.arange(len(lane.start)), names)) for lane in gpu]
    else:
        # Leaving a kernel out would show the GPU as idle. Each kept one can add a bundle, as can each gap.
        kept = _longest(gpu, gpu_room // 3)
        for lane, keep in zip(gpu, kept, strict=True):
            gaps = max(gpu_room * len(lane.start) // (3 * kernels), 1)
            lanes.append(_lane_json(lane, *_bundled(lane, keep, gaps, names)))
        notes.append(f"the {kernels - gpu_room // 3:,} shortest of {kernels:,} kernels are drawn in bundles")
    return {
        "length": scene.length_ns,
        "lanes": lanes,
        "busy": scene.busy,
        "coarse": scene.coarse_because,
        "dropped": ", and ".join(notes) or None,
    }


def _longest(lanes: list[Lane], most: int) -> list[Column]:
    """For each lane, which of its events are among the longest of all."""
    if not lanes:
        return []
    lengths = np.concatenate([lane.end - lane.start for lane in lanes])
    keep = np.zeros(len(lengths), bool)
    keep[np.argsort(-lengths, kind="stable")[: max(most, 0)]] = True
    return np.split(keep, np.cumsum([len(lane.start) for lane in lanes])[:-1])


def _named(lane: Lane, rows: Column, names: Numbering) -> tuple[Column, Column, list[int]]:
    streams = lane.stream[rows].tolist() if lane.on_gpu else [None] * len(rows)
    events = zip(lane.name[rows].tolist(), lane.kind[rows].tolist(), streams, strict=True)
    numbers = [names[shortened(lane.names[name], _MAX_NAME), kind, stream] for name, kind, stream in events]
    return lane.start[rows], lane.end[rows], numbers


def _bundled(lane: Lane, keep: Column, gaps: int, names: Numbering) -> tuple[Column, Column, list[int]]:
    """Neighbours become one event. The longest kernels and the longest gaps stay as they are."""
    gap = lane.start - np.concatenate([[0], np.maximum.accumulate(lane.end)[:-1]])
    opens = keep | np.concatenate([[True], keep[:-1]])
    opens[np.argsort(-gap, kind="stable")[:gaps]] = True
    first = np.flatnonzero(opens)
    start, end = lane.start[first], np.maximum.reduceat(lane.end, first)
    counts, numbers = np.diff(first, append=len(opens)), np.zeros(len(first), np.int64)
    numbers[counts == 1] = _named(lane, first[counts == 1], names)[2]
    busy = np.add.reduceat(lane.end - lane.start, first)
    for n in np.flatnonzero(counts > 1).tolist():
        # In tenths, so that the table of names stays small.
        share = percent(round(min(busy[n] / max(end[n] - start[n], 1), 1), 1), 1)
        numbers[n] = names[f"{counts[n]:,} short kernels, about {share} busy", int(lane.kind[first[n]]), None]
    return start, end, numbers.tolist()


def _lane_json(
    lane: Lane, start: Column, end: Column, names: list[int], whole: bool = True
) -> dict[str, Any]:
    return {
        "label": lane.label,
        "gap": lane.gap if whole or not lane.gap else f"{lane.gap}, or in events that are left out",
        "fine": lane.fine,
        # Each from the one before, which takes half the digits.
        "start": np.diff(start, prepend=0).tolist(),
        "length": (end - start).tolist(),
        "name": names,
    }
