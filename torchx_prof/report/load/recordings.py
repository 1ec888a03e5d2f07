"""Finds the files to read, and which of them are forms of one recording."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from torchx_prof.errors import BadInput
from torchx_prof.rundir.folder import RunDir

_SUFFIXES = (".nsys-rep", ".sqlite", ".json", ".json.gz")
_SUMMARY = ".summary.json.gz"
_FORM = re.compile(r"(?:(?:\.summary|\.pt\.trace)?\.json(?:\.gz)?|\.nsys-rep|\.sqlite)$")
# What a run keeps beside its traces, for when a part of its folder was copied elsewhere.
_SIDE_FILE = re.compile(r"rank\d+\..*\.(?:nvml|tensors)\.json")
_WINDOW_FOLDER = re.compile(r"window-([0-9]+)")
_ATTEMPT_FOLDER = re.compile(r"attempt-([0-9]+)")


@dataclass
class Recording:
    trace: Path | None = None
    summary: Path | None = None

    def files(self, needs_trace: bool) -> list[Path]:
        """Best first."""
        order = (self.trace, self.summary) if needs_trace else (self.summary, self.trace)
        return [path for path in order if path]


@dataclass
class PlaceInRun:
    run: RunDir
    attempt: int | None = None
    window: int | None = None


def place_in_run(path: Path) -> PlaceInRun | None:
    """Where `path` is a run folder, or the folder of one of its attempts or windows."""
    if RunDir(path).holds_run():
        return PlaceInRun(RunDir(path))
    folder = path.resolve()
    if window := _WINDOW_FOLDER.fullmatch(folder.name):
        folder = folder.parent
    if (attempt := _ATTEMPT_FOLDER.fullmatch(folder.name)) and RunDir(folder.parent).holds_run():
        return PlaceInRun(RunDir(folder.parent), int(attempt[1]), int(window[1]) if window else None)
    return None


def find_recordings(paths: list[Path], dumps: Collection[Path] = ()) -> list[Recording]:
    """`dumps` are the Flight Recorder's files among them."""
    found = [file for path in paths for file in (_files_in(path, dumps) if path.is_dir() else [path])]
    found = list({os.path.realpath(file): file for file in found if file not in dumps}.values())
    alike: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for file in [file for file in found if not _SIDE_FILE.fullmatch(file.name)] or found:
        # A run keeps a window's traces and their summaries in two folders.
        folder = file.parent.parent if file.parent.name in ("traces", "data") else file.parent
        alike[os.path.abspath(folder), _FORM.sub("", file.name)].append(file)
    return [recording for files in alike.values() for recording in _recordings(files)]


def _recordings(files: list[Path]) -> list[Recording]:
    """`files` have one name, but for their endings."""
    summaries = [file for file in files if file.name.endswith(_SUMMARY)]
    traces = [file for file in files if file not in summaries]
    for file in list(traces):
        packed, report = file.with_name(f"{file.name}.gz"), file.with_suffix(".nsys-rep")
        if packed in traces:
            traces.remove(packed)
        elif file.suffix == ".sqlite" and file.is_file() and report in traces and report.is_file():
            # The export is quicker to read, unless the report is newer.
            traces.remove(report if file.stat().st_mtime >= report.stat().st_mtime else file)
        elif file.suffix == ".sqlite" and file.parent.name == "data":
            # A node that cannot make a summary keeps its export in its place.
            traces = [other for other in traces if other.suffix != ".nsys-rep"]
    if len(summaries) == len(traces) == 1:
        return [Recording(traces[0], summaries[0])]
    return [*(Recording(trace=file) for file in traces), *(Recording(summary=file) for file in summaries)]


def _files_in(folder: Path, dumps: Collection[Path]) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        if RunDir(parent).holds_run():
            raise BadInput(f"{folder} holds the run folder {parent}. Give one run folder, by its own path.")
        folders[:] = [name for name in folders if not name.startswith(".")]
        if "status" in folders and any(map(_WINDOW_FOLDER.fullmatch, folders)):
            # An attempt's folder without its run. Only its windows hold traces.
            folders.remove("status")
            continue
        found += [
            Path(parent, name) for name in names if name.endswith(_SUFFIXES) and not name.startswith(".")
        ]
    if not found and not any(dump.is_relative_to(folder) for dump in dumps):
        raise BadInput(
            f"{folder} holds no {', '.join(_SUFFIXES)} files, and no Flight Recorder dump. "
            "Give a run folder or trace files."
        )
    return sorted(found, key=_natural_order)


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]
