"""Keeps a node's step log small, however long the job runs."""

from __future__ import annotations

import collections
import contextlib
from pathlib import Path

from torchx_prof import json_lines
from torchx_prof.rundir import step_log, typed
from torchx_prof.rundir.atomic import replacing
from torchx_prof.rundir.step_log import FIRST, Batch, LongStep, Reading

# A log is thinned when it has grown to this for each of its ranks.
MOST_BYTES = 600_000
_OLD_ROWS, _RECENT_ROWS = 1024, 512
_LONG_STEPS_OF_A_SIZE = 64
_READINGS = 256
_FIRST_SAMPLES, _LAST_SAMPLES = 20, 100


def thin_file(path: Path) -> None:
    batches = []
    with path.open("rb") as file:
        for line in file:
            with contextlib.suppress(TypeError):
                batches.append(typed.from_json(Batch, json_lines.decode(line)))
    with replacing(path) as draft:
        draft.write_bytes(b"".join(thin(process).to_line() for process in _worth_keeping(batches)))


def _worth_keeping(batches: list[Batch]) -> list[Batch]:
    """Of each rank's processes, the one with the most steps and the latest."""
    of_rank = collections.defaultdict(list)
    for process in step_log.join_batches(batches):
        of_rank[process.rank].append(process)
    kept = []
    for processes in of_rank.values():
        longest, latest = max(processes, key=step_log.step_count), processes[-1]
        kept += [longest] if longest is latest else [longest, latest]
    return kept


def thin(process: Batch) -> Batch:
    """Every sum stays exact."""
    rows = [step_log.padded(row) for row in process.rows]
    if old := rows[:-_RECENT_ROWS]:
        width = step_log.width_for(old[-1][FIRST] - old[0][FIRST] + 1, _OLD_ROWS)
        rows[: len(old)] = step_log.merge_rows(old, width)
    process.rows = list(map(step_log.trimmed, rows))
    process.long_steps = _thin_long_steps(process.long_steps)
    process.readings = _thin_readings(process.readings)
    del process.usual_samples[_FIRST_SAMPLES:-_LAST_SAMPLES]
    return process


def _thin_long_steps(steps: list[LongStep]) -> list[LongStep]:
    """Each size is thinned by itself, so a rare stall outlives any number of small ones.

    Which steps stay depends on their numbers alone, so all ranks keep the same ones.
    """
    of_size = collections.defaultdict(list)
    for step in steps:
        of_size[step.time.bit_length()].append(step)
    kept = []
    for alike in of_size.values():
        weight = max(step.weight for step in alike)
        while len(alike := [s for s in alike if _lot(s.step) < 1 / weight]) > _LONG_STEPS_OF_A_SIZE:
            weight *= 2
        for step in alike:
            step.weight = weight
        kept += alike
    return sorted(kept, key=lambda step: step.step)


def _lot(step: int) -> float:
    """Between 0 and 1, and spread evenly whatever the period of the steps."""
    mixed = (step + 1) * 0x9E3779B97F4A7C15 % 2**64
    return (mixed ^ mixed >> 31) * 0xD6E8FEB86659FD93 % 2**64 / 2**64


def _thin_readings(readings: list[Reading]) -> list[Reading]:
    """The first, the last, the peaks, and one for each stretch of steps."""
    if len(readings) <= _READINGS:
        return readings
    width = step_log.width_for(readings[-1].step - readings[0].step + 1, _READINGS)
    peaks = [max(readings, key=lambda r: r.rss), max(readings, key=lambda r: r.gpu_allocated)]
    chosen = [readings[0], *peaks, *{reading.step // width: reading for reading in readings}.values()]
    return sorted({reading.step: reading for reading in chosen}.values(), key=lambda reading: reading.step)
