"""Turns anybody's trace files, and folders of them, into ranks."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path

from torchx_prof.analysis.job.model import Rank
from torchx_prof.analysis.units import plural
from torchx_prof.errors import BadInput
from torchx_prof.report.load.reading import Reader, add_problem, add_window
from torchx_prof.report.load.trace_file import Reading
from torchx_prof.report.model import LoadedJob
from torchx_prof.rundir.folder import RunDir
from torchx_prof.summary.model import WindowSummary

_SUFFIXES = (".nsys-rep", ".sqlite", ".json", ".json.gz")
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!local.)rank[-_.]?(\d{1,7})(?!\d)", re.IGNORECASE)


def load_files(paths: list[Path], reader: Reader) -> LoadedJob:
    files = {
        os.path.realpath(file): file
        for path in paths
        for file in (_traces_in(path) if path.is_dir() else [path])
    }
    readings = reader.read([(file, None) for file in files.values()])
    loaded = LoadedJob(paths[0].resolve().name if len(paths) == 1 else plural(len(files), "file"), [])
    ranks: dict[int, Rank] = {}
    members: list[tuple[Reading, Rank]] = []
    unnumbered: list[tuple[Reading, WindowSummary | None]] = []
    # Files with events choose first, so that a stray file cannot take a real rank's number.
    for reading in sorted(readings, key=lambda reading: not any(w.event_count for w in reading.windows)):
        windows: list[WindowSummary | None] = [*reading.windows] or [None]
        for window, number in zip(windows, _claimed_ranks(reading), strict=True):
            if number is None or (number in ranks and not _continues(ranks[number], window)):
                unnumbered.append((reading, window))
                if number is not None and window is not None:
                    loaded.notes.append(
                        f"{reading.path.name} also claims rank {number}, so it got a free number."
                    )
            else:
                members.append(
                    (reading, _add(ranks.setdefault(number, Rank(number)), reading, window, loaded))
                )
    free = (number for number in itertools.count() if number not in ranks)
    strays = []
    by_process: dict[tuple[str | None, int], Rank] = {}
    for reading, window in unnumbered:
        if window is None:
            strays.append(rank := Rank(None))
        elif (
            window.host
            and (earlier := by_process.get((window.host, window.pid)))
            and _follows(earlier, window)
        ):
            rank = earlier
        else:
            number = next(free)
            rank = ranks[number] = by_process[window.host, window.pid] = Rank(number)
        members.append((reading, _add(rank, reading, window, loaded)))
    for reading, rank in members:
        rank.windows.sort(key=lambda window: _extent(window)[0])
        if reading.status != "complete":
            add_problem(rank, reading)
    loaded.ranks = [*(ranks[number] for number in sorted(ranks)), *strays]
    world_size = max(
        (window.world_size or 0 for reading in readings for window in reading.windows), default=0
    )
    if world_size > len(ranks):
        loaded.notes.append(f"The job had {world_size:,} ranks, and these files hold {len(ranks):,}.")
    return loaded


def _add(rank: Rank, reading: Reading, window: WindowSummary | None, loaded: LoadedJob) -> Rank:
    if window is None:
        rank.files.append(str(reading.path))
    else:
        add_window(rank, window, str(reading.path))
        loaded.sources[window] = [] if reading.is_summary else [reading.path]
    return rank


def _traces_in(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        if RunDir(parent).holds_run():
            raise BadInput(f"{folder} holds the run folder {parent}. Give one run folder, by its own path.")
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [
            Path(parent, name) for name in names if name.endswith(_SUFFIXES) and not name.startswith(".")
        ]
    if not found:
        raise BadInput(f"{folder} holds no {', '.join(_SUFFIXES)} files. Give a run folder or trace files.")
    # A report and its export are one recording. The export is quicker, unless the report is newer.
    doubles = set()
    for report in (path for path in found if path.suffix == ".nsys-rep"):
        export = report.with_suffix(".sqlite")
        if export.is_file() and report.is_file():
            doubles.add(report if export.stat().st_mtime >= report.stat().st_mtime else export)
    return sorted(set(found) - doubles, key=_natural_order)


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]


def _claimed_ranks(reading: Reading) -> list[int | None]:
    in_name = _RANK_IN_NAME.search(reading.path.name) or _RANK_IN_NAME.fullmatch(reading.path.parent.name)
    stated = reading.windows[0].rank if reading.windows else None
    first = stated if stated is not None else int(in_name[1]) if in_name else None
    # Several processes in a file are the local ranks of one launcher, and the number is the launcher's.
    count = max(len(reading.windows), 1)
    return [None if first is None else first * count + local for local in range(count)]


def _extent(window: WindowSummary) -> tuple[int, int]:
    last = window.steps[-1]
    return window.origin_ns + window.steps[0].start_ns, window.origin_ns + last.start_ns + last.duration_ns


def _follows(rank: Rank, window: WindowSummary) -> bool:
    """A stricter `_continues`, for when only the process id ties the two together: both need events."""
    return bool(window.event_count and rank.windows) and _continues(rank, window)


def _continues(rank: Rank, window: WindowSummary | None) -> bool:
    """Whether this can be another window of the same process."""
    if window is None:
        return False
    if not window.event_count:
        return True
    start, end = _extent(window)
    return all(
        other.source == window.source and (end <= _extent(other)[0] or start >= _extent(other)[1])
        for other in rank.windows
    )
