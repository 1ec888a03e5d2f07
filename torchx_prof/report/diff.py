"""`diff`, and the `Diff` that it returns: a comparison with its renderers attached."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import msgspec

from torchx_prof.errors import BadInput
from torchx_prof.report.api import Report, load_report
from torchx_prof.report.comparison import Comparison
from torchx_prof.report.render.json_documents import diff_document


@runtime_checkable
class _Job(Protocol):
    """Ours, or one of the submitit executor."""

    run_dir: Path


_Run = Report | _Job | str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Diff(Comparison):
    """`step`, `mean_step`, `breakdown` and `differences` have the fields of `diff --json` as attributes."""

    def to_json(self, *, fail_above: float | None = None) -> dict[str, Any]:
        """What `diff --json` prints, as plain dictionaries and lists. `fail_above` is as `--fail-above`."""
        return msgspec.to_builtins(diff_document(self, fail_above))

    def write_html(self, path: str | os.PathLike[str]) -> None:
        # On use, like the text's renderer: jinja2 and rich are slow to import.
        from torchx_prof.report.render.html import write_diff_html

        write_diff_html(self, Path(path))

    def _repr_html_(self) -> str:
        from torchx_prof.report.render.html import diff_notebook_html

        return diff_notebook_html(self)

    def __str__(self) -> str:
        from torchx_prof.report.render.console import plain
        from torchx_prof.report.render.diff_text import render_diff

        return plain(render_diff(self))

    def __repr__(self) -> str:
        return f"<Diff of {self.before.name!r} and {self.after.name!r}: {self.verdict!r}>"


def diff(a: _Run, b: _Run, **options: Any) -> Diff:
    """Compare run `b` with run `a`. Each is a path, a list of trace files, a `Job` or a `Report`.

    `options` are those of `load_report`, and apply to both runs.
    """
    before, after = (_report(run, options) for run in (a, b))
    if before.name == after.name:
        # Copies, since the reports may be the caller's.
        before, after = copy.copy(before), copy.copy(after)
        before.name, after.name = _distinct_names(before, after)
    return Diff(before, after)


def _report(run: _Run, options: dict[str, Any]) -> Report:
    if not isinstance(run, Report):
        return load_report(run.run_dir if isinstance(run, _Job) else run, **options)
    if options:
        raise BadInput(
            f"{next(iter(options))} cannot change the report {run.name!r}, which is loaded. "
            "Give it to load_report, or give diff the path."
        )
    return run


def _distinct_names(*reports: Report) -> list[str]:
    names = [report.loaded.paths[0] if report.loaded.paths else report.name for report in reports]
    for part in ("attempt", "window"):
        numbers = [getattr(report.loaded, part) for report in reports]
        if names[0] == names[1] and numbers[0] != numbers[1]:
            names = [
                name if n is None else f"{name}, {part} {n}" for name, n in zip(names, numbers, strict=True)
            ]
    return names
