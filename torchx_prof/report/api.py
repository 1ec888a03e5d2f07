"""`load_report`, and the `Report` that it returns: the model with its renderers attached."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import msgspec

from torchx_prof.errors import BadInput
from torchx_prof.report.load.loose_files import load_files
from torchx_prof.report.load.reading import Progress, Reader
from torchx_prof.report.load.recordings import place_in_run
from torchx_prof.report.load.trace_file import ReadOptions
from torchx_prof.report.model import ReportModel
from torchx_prof.report.render.json_documents import report_document, report_pieces
from torchx_prof.rundir.folder import RunDir

_Path = str | os.PathLike[str]


class Report(ReportModel):
    """`ranks`, `stragglers` and `findings` have the fields of `report --json` as attributes."""

    def to_json(self, *, brief: bool = False) -> dict[str, Any]:
        """What `report --json` prints, as plain dictionaries and lists. `brief` is as `--brief`."""
        return msgspec.to_builtins(report_document(self, brief))

    def json_bytes(self, *, brief: bool = False) -> bytes:
        return b"".join(report_pieces(self, brief))

    def write_json(self, file: IO[bytes], *, brief: bool = False) -> None:
        """Streams it, for a job whose JSON would not fit in memory."""
        file.writelines(report_pieces(self, brief))

    def write_html(self, path: str | os.PathLike[str]) -> None:
        # On use, like the text's renderer: jinja2 and rich are slow to import.
        from torchx_prof.report.render.html import write_html

        write_html(self, Path(path))

    def metrics(self) -> dict[str, float]:
        """The main figures, under names that any experiment tracker takes. Unknown ones are left out."""
        from torchx_prof.report.metrics import metrics_of

        return metrics_of(self)

    def _repr_html_(self) -> str:
        from torchx_prof.report.render.html import notebook_html

        return notebook_html(self)

    def __str__(self) -> str:
        from torchx_prof.report.render.text import as_plain_text

        return as_plain_text(self)

    def __repr__(self) -> str:
        return f"<Report {self.name!r}: {self.verdict!r}>"


def load_report(
    *paths: _Path | Iterable[_Path],
    attempt: int | None = None,
    window: int | None = None,
    step_range: str | None = None,
    nsys: str | None = None,
    comm_kernels: str | None = None,
    jobs: int = 1,
    progress: Progress | None = None,
    step_log: bool = True,
    model_flops: float | str | None = None,
    peak_tflops: float | str | None = None,
) -> Report:
    """Summarise one run folder, or any trace files and folders of them.

    A file that cannot be read gets a status in the report, and raises nothing.

    Args:
        paths: one or several, or a list of them.
        attempt: of a run folder; by default the latest that has data.
        window: the number of the only window to report on; by default all.
        step_range: a regular expression for the ranges that mark steps, in place of the usual marks.
        nsys: the program that exports `.nsys-rep` files; by default it is searched for.
        comm_kernels: a regular expression for communication kernels besides the known ones.
        jobs: how many processes may read traces at once.
        progress: called with the number of files read so far, and the number of all.
        step_log: whether to read a run folder's step log, which takes long for a large and long job.
        model_flops: the FLOPs of one step of the whole job, for MFU; by default the run's option.
        peak_tflops: one GPU's peak; by default the run's option, or that of a GPU that we know.
    """
    given = _checked_paths(paths)
    if jobs < 1:
        raise BadInput(f"--jobs is {jobs}. Give 1 or more.")
    if window is not None and not isinstance(window, int):
        raise BadInput(f"--window is {window!r}. Give a window's number, such as 0.")
    patterns = _pattern("--comm-kernels", comm_kernels), _pattern("--step-range", step_range)
    reader = Reader(ReadOptions(_checked_nsys(nsys), *patterns), jobs, progress)
    figures = _checked_figures({"model_flops": model_flops, "peak_tflops": peak_tflops})
    origin: dict[str, Any] = {"paths": list(map(str, given)), "nsys": reader.options.nsys, "window": window}
    origin |= {"comm_kernels": patterns[0], "step_range": patterns[1]}
    if len(given) == 1 and (place := place_in_run(given[0])):
        from torchx_prof.report.load.run_folder import load_run

        attempt = _agreed("attempt", attempt, place.attempt, given[0])
        window = _agreed("window", window, place.window, given[0])
        loaded = load_run(place.run, attempt, reader, window, step_log)
        launched = place.run.manifest.get("options")
        figures = _checked_figures(launched if isinstance(launched, dict) else {}, " (in run.json)") | figures
        return Report(replace(loaded, **origin, **figures))
    if runs := [path for path in given if RunDir(path).holds_run()]:
        raise BadInput(f"{runs[0]} is a run folder. Give it alone, or compare two with `torchx-prof diff`.")
    if attempt is not None:
        raise BadInput(
            f"--attempt {attempt} needs a run folder, and {given[0]} has no run.json. Leave it out."
        )
    return Report(replace(load_files(given, reader, window), **origin, **figures))


def _checked_paths(arguments: Iterable[_Path | Iterable[_Path]]) -> list[Path]:
    fix = "Give a run folder or trace files."
    paths: list[object] = []
    for argument in arguments:
        if isinstance(argument, Iterable) and not isinstance(argument, (str, bytes, os.PathLike)):
            paths += argument
        else:
            paths.append(argument)
    if not paths:
        raise BadInput(f"There is nothing to report on. {fix}")
    checked = []
    for path in paths:
        spelled = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(spelled, str) or not (os.path.isfile(spelled) or os.path.isdir(spelled)):
            raise BadInput(f"{spelled!r} is not a file or a folder. {fix}")
        checked.append(Path(spelled))
    return checked


def _checked_figures(options: Mapping[str, object], origin: str = "") -> dict[str, Any]:
    given = {name: options[name] for name in ("model_flops", "peak_tflops") if options.get(name) is not None}
    if not given:
        return {}
    from torchx_prof.options.sources import parse

    return {name: parse(name, value, origin) for name, value in given.items()}


def _agreed(option: str, asked: int | None, of_folder: int | None, folder: Path) -> int | None:
    if None not in (asked, of_folder) and asked != of_folder:
        raise BadInput(
            f"--{option} is {asked}, and {folder} is of {option} {of_folder}. Leave the option out."
        )
    return asked if of_folder is None else of_folder


def _checked_nsys(nsys: str | None) -> str | None:
    if not nsys:
        return None
    from torchx_prof.nsys.program import find_nsys

    if not (found := find_nsys(nsys)):
        raise BadInput(f"--nsys {nsys!r} is not a program. Give the path of nsys, or leave the option out.")
    return found


def _pattern(flag: str, text: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(text) if text else None
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInput(f"{flag} {text!r} is not a regular expression ({error}). Try 'name1|name2'.") from None
