"""`torchx-prof capture`: record the next steps of a running job, and report on them."""

from __future__ import annotations

import argparse
import contextlib
import json
import shlex
import sys
from collections.abc import Iterator

from torchx_prof.launch.capture import CaptureClient, Tell
from torchx_prof.launch.job import Job
from torchx_prof.notation import STEP_SPAN, spell_span
from torchx_prof.rundir.window_request import DEFAULT_STEPS
from torchx_prof.terminal import printable, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN", help="the run folder")
    parser.add_argument(
        "--count", type=int, default=DEFAULT_STEPS, metavar="N", help="steps to record (default: %(default)s)"
    )
    parser.add_argument("--no-wait", action="store_true", help="return once the job has been asked")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")


def run(args: argparse.Namespace) -> int:
    job = Job(args.run_dir)
    with _progress_line() as tell:
        client = CaptureClient(job, tell)
        request = client.request(args.count)
    later = f"torchx-prof report {shlex.quote(args.run_dir)} --window {request.window}"
    say(f"capturing steps {spell_span(request.steps, STEP_SPAN)} as window {request.window}")
    for note in request.notes:
        say(note)
    if args.no_wait or request.held_until_end:
        if args.json:
            fields = {**vars(request), "steps": list(request.steps)}
            print(json.dumps({"format": 1, **fields}))
        else:
            print(printable(f"Once it is saved, run: {later}"))
        return 0
    try:
        with _progress_line() as tell:
            client.tell = tell
            client.wait(request)
    except KeyboardInterrupt:
        say(f"the job still records the window. Once it is saved, run: {later}")
        raise
    from torchx_prof.report.api import load_report
    from torchx_prof.report.render.console import show
    from torchx_prof.report.render.text import render

    report = load_report(job.run_dir, attempt=request.attempt, window=request.window)
    if args.json:
        print(report.json_bytes().decode())
    else:
        show(render(report))
    return 0 if report.complete else 1


@contextlib.contextmanager
def _progress_line() -> Iterator[Tell]:
    """On a terminal, one line that changes. In a log, a line for each change but that of the step."""
    if not sys.stderr.isatty():
        said: list[str] = []

        def say_news(text: str) -> None:
            if said[-1:] != [news := text.partition(";")[0]]:
                said.append(news)
                say(text)

        yield say_news
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda text: status.update(Text(printable(text)))
