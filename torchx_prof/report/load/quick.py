"""The headline of a run that has none on record, where it can be had in a moment."""

from __future__ import annotations

from torchx_prof.report.load.reading import Reader, Request
from torchx_prof.report.load.run_folder import MOST_HELD_WHOLE, load_run
from torchx_prof.report.load.trace_file import Reading, ReadOptions
from torchx_prof.report.model import ReportModel
from torchx_prof.rundir import pulse, step_log
from torchx_prof.rundir.folder import RunDir, suffix_for
from torchx_prof.rundir.headline import Headline

_MOST_BYTES = 5_000_000  # of summaries, and of step logs


class _TooSlow(Exception):
    pass


class _SummaryReader(Reader):
    def read(self, requests: list[Request]) -> list[Reading]:
        paths = [path for path, _ in requests]
        if not all(path.name.endswith(suffix_for("summary", path)) for path in paths):
            raise _TooSlow
        if sum(path.stat().st_size for path in paths) > _MOST_BYTES:
            raise _TooSlow
        return super().read(requests)


def quick_headline(run: RunDir) -> Headline | None:
    """None for a large run, and for one whose traces would have to be read."""
    if run.manifest["world_size"] > MOST_HELD_WHOLE:
        return None
    logs = (log for n in run.attempts() for log in pulse.files_in(run.attempt(n).watch, step_log.SUFFIX))
    if sum(log.stat().st_size for log in logs) > _MOST_BYTES:
        return None
    try:
        return ReportModel(load_run(run, None, _SummaryReader(ReadOptions()))).headline
    except _TooSlow:
        return None
