"""`load_report`, and the `Report` that it returns: the model with its renderers attached."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import msgspec

from torchx_prof.errors import BadInput
from torchx_prof.report.load.loose_files import load_files
from torchx_prof.report.load.reading import Progress, Reader
from torchx_prof.report.load.trace_file import ReadOptions
from torchx_prof.report.model import ReportModel
from torchx_prof.report.render.json_documents import encode_json, report_document
from torchx_prof.rundir.folder import RunDir


class Report(ReportModel):
    """`ranks`, `stragglers` and `findings` have the fields of `report --json` as attributes."""

    def to_json(self) -> dict[str, Any]:
        """What `report --json` prints, as plain dictionaries and lists."""
        return msgspec.to_builtins(report_document(self))

    def json_bytes(self) -> bytes:
        return encode_json(report_document(self))

    def write_html(self, path: str | os.PathLike[str]) -> None:
        # On use, like the text's renderer: jinja2 and rich are slow to import.
        from torchx_prof.report.render.html import write_html

        write_html(self, Path(path))

    def __str__(self) -> str:
        from torchx_prof.report.render.text import as_plain_text

        return as_plain_text(self)

    def __repr__(self) -> str:
        return f"<Report {self.name!r}: {self.verdict!r}>"


def load_report(
    *paths: str | os.PathLike[str],
    attempt: int | None = None,
    nsys: str | None = None,
    comm_kernels: str | None = None,
    jobs: int = 1,
    progress: Progress | None = None,
) -> Report:
    """Summarise one run folder, or any trace files and folders of them.

    A file that cannot be read gets a status in the report, and raises nothing.

    Args:
        attempt: of a run folder; by default the latest that has data.
        nsys: the program that exports `.nsys-rep` files; by default it is searched for.
        comm_kernels: a regular expression for communication kernels besides NCCL's and RCCL's.
        jobs: how many processes may read traces at once.
        progress: called with the number of files read so far, and the number of all.
    """
    given = [Path(path) for path in paths]
    if not given:
        raise BadInput("There is nothing to report on. Give a run folder or trace files.")
    for path, spelled in zip(given, paths, strict=True):
        if not os.fspath(spelled) or not (os.path.isfile(path) or os.path.isdir(path)):
            raise BadInput(
                f"{os.fspath(spelled)!r} is not a file or a folder. Give a run folder or trace files."
            )
    if jobs < 1:
        raise BadInput(f"--jobs is {jobs}. Give 1 or more.")
    reader = Reader(ReadOptions(_checked_nsys(nsys), _pattern(comm_kernels)), jobs, progress)
    runs = [run for run in map(RunDir, given) if run.holds_run()]
    if runs and len(given) > 1:
        raise BadInput(
            f"{runs[0].path} is a run folder. Give it alone, or compare two with `torchx-prof diff`."
        )
    if runs:
        from torchx_prof.report.load.run_folder import load_run

        return Report(load_run(runs[0], attempt, reader))
    if attempt is not None:
        raise BadInput(
            f"--attempt {attempt} needs a run folder, and {given[0]} has no run.json. Leave it out."
        )
    return Report(load_files(given, reader))


def _checked_nsys(nsys: str | None) -> str | None:
    if not nsys:
        return None
    from torchx_prof.nsys.program import find_nsys

    if not (found := find_nsys(nsys)):
        raise BadInput(f"--nsys {nsys!r} is not a program. Give the path of nsys, or leave the option out.")
    return found


def _pattern(text: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(text) if text else None
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInput(
            f"--comm-kernels {text!r} is not a regular expression ({error}). Try 'name1|name2'."
        ) from None
