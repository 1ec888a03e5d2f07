"""Writes the report at the end of a job: the page into the run folder, and the text to its output."""

from __future__ import annotations

import gc
import shlex
import sys
from typing import TYPE_CHECKING

from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.rundir import pulse, step_log
from torchx_prof.rundir.facts import RunFacts
from torchx_prof.rundir.folder import RunDir
from torchx_prof.rundir.headline import write_headline
from torchx_prof.rundir.held import run_key
from torchx_prof.terminal import printable

if TYPE_CHECKING:
    from torchx_prof.report.api import Report

# The whole allocation waits for this report. So many bytes of step log take about half a minute and 1 GB.
_MOST_LOG_BYTES = 250_000_000
# Likewise for the page's timeline: the traces that it reads again, and the time to export one.
_MOST_TRACE_BYTES, _EXPORT_S = 64 * 2**20, 60


def main(run_dir: str, attempt: str) -> int:
    # A report makes many objects and no cycles, so collections would only cost time.
    gc.disable()
    run = RunDir(run_dir)
    key = run_key(run)
    by_hand = f"torchx-prof report {shlex.quote(run_dir)}"
    lacking = "report"
    try:
        if all(status.status == "not_profiled" for status in run.attempt(int(attempt)).statuses()):
            text = "torchx-prof: no rank was profiled"
        else:
            from torchx_prof.report.api import load_report

            logs = pulse.files_in(run.attempt(int(attempt)).watch, step_log.SUFFIX)
            small = sum(log.stat().st_size for log in logs) <= _MOST_LOG_BYTES
            report = load_report(run.path, attempt=int(attempt), step_log=small)
            text = f"{str(report).rstrip()}\n\ntorchx-prof: to see it again: {by_hand}"
            if run_key(run) != key:
                raise RunFailed(f"{run_dir} was moved or deleted meanwhile")
            # The page reads traces again, and whatever comes of that must not cost the verdict.
            _say(text)
            lacking = "page"
            write_headline(run.attempt(int(attempt)), report.headline)
            _write_page(report, run)
            text = f"torchx-prof: as a page: {run.html_report}"
    except ImportError as error:
        by_hand += " --html report.html" * (lacking == "page")
        text = f"torchx-prof: {error.name} is not installed here; for the {lacking}, run: {by_hand}"
    except (BadInput, RunFailed, OSError) as error:
        text = f"torchx-prof: there is no {lacking}: {error}"
    _say(text)
    return 0


def _say(text: str) -> None:
    sys.stdout.buffer.write(printable(text).encode(errors="replace") + b"\n")
    sys.stdout.buffer.flush()


def _write_page(report: Report, run: RunDir) -> None:
    from torchx_prof.report.render.html import write_html

    report.loaded.nsys = RunFacts.from_manifest(run.manifest).options.get("nsys")
    write_html(report, run.html_report, _MOST_TRACE_BYTES, _EXPORT_S)
