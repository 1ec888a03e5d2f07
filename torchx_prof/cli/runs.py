"""`torchx-prof runs`: list the runs in a folder."""

from __future__ import annotations

import argparse
import io
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict

from torchx_prof.analysis.units import duration, shortened
from torchx_prof.launch.runs import RunEntry, list_runs
from torchx_prof.rundir.manifest import created_at
from torchx_prof.terminal import printable

_DEFAULT = "prof-runs"
_HEADINGS = ("Date", "Name", "Ranks", "Commit", "State", "Step", "Folder", "Verdict")
_FIGURES = ("Ranks", "Step")
_LONGEST_NAME = 24
# On a terminal with less room than this beside the columns, the verdict gets a line of its own.
_SHORTEST_VERDICT = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", metavar="DIR", help=f"where the runs are (default: {_DEFAULT}, or else here)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")


def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    folder = args.folder if args.folder is not None else _DEFAULT if os.path.isdir(_DEFAULT) else "."
    entries = list_runs(folder)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if args.json:
        print(json.dumps({"format": 1, "runs": list(map(asdict, entries))}))
    elif entries:
        print(*_lines(entries, shutil.get_terminal_size().columns if sys.stdout.isatty() else None), sep="\n")
    else:
        print(printable(f"There is no run in {os.path.abspath(folder)}."))
    return 0


def _lines(entries: list[RunEntry], room: int | None) -> Iterator[str]:
    """`room` is the terminal's width. In a pipe, each run has one whole line."""
    rows = [list(_HEADINGS), *([printable(c).replace("\n", "\\n") for c in _cells(e)] for e in entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        columns = zip(_HEADINGS[:-1], row, widths, strict=False)
        line = "".join(f"{cell:{'>' if name in _FIGURES else '<'}{width}}  " for name, cell, width in columns)
        if room is None:
            yield line + row[-1]
        elif room - len(line) >= _SHORTEST_VERDICT:
            yield line + shortened(row[-1], room - len(line))
        else:
            yield line.rstrip()
            if row is not rows[0] and row[-1] != "-":
                yield "  " + shortened(row[-1], max(room - 2, 20))
    if any(entry.dirty for entry in entries):
        yield "A + after a commit means that there were uncommitted changes."
    if any(entry.verdict is None and entry.state != "PENDING" for entry in entries):
        yield "For a run without a verdict, use `torchx-prof report FOLDER`."


def _cells(entry: RunEntry) -> list[str]:
    created = created_at({"created": entry.created})
    return [
        "-" if created is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(created)),
        shortened(entry.name, _LONGEST_NAME),
        str(entry.world_size or "-"),
        entry.commit[:7] + "+" * bool(entry.dirty) if entry.commit else "-",
        entry.state + ", hung" * (entry.hung and entry.state == "RUNNING"),
        duration(entry.step_ns) if entry.step_ns else "-",
        entry.path,
        entry.verdict or "-",
    ]
