"""`torchx-prof report`: summarise a run folder or trace files."""

from __future__ import annotations

import argparse

from torchx_prof.cli.reading_flags import (
    add_flops_options,
    add_paths,
    add_reading_options,
    collector_paused,
    load,
    row_count,
)
from torchx_prof.errors import BadInput
from torchx_prof.terminal import say

_MOST_RANKS_FREED = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument("--brief", action="store_true", help="print JSON without each rank's tables")
    parser.add_argument("--html", metavar="FILE", help="also write a page that works offline")
    parser.add_argument("--full", action="store_true", help="show every finding, rank, note and table")
    parser.add_argument(
        "--top",
        type=row_count,
        metavar="N",
        help="rows per table, however long the text gets (default: up to 5, on one screen; 20 with --full)",
    )
    add_flops_options(parser)
    add_reading_options(parser)


def run(args: argparse.Namespace) -> int:
    with collector_paused():
        return _report(args)


def _keep_until_exit(report: object) -> None:
    """Freeing a large job's objects one by one would take a tenth of the command's time."""
    cycle = [report]
    cycle.append(cycle)


def _report(args: argparse.Namespace) -> int:
    report = load(args.paths, args)
    if args.html is not None:
        report.write_html(args.html)
        say(f"wrote {args.html}")
    if args.json or args.brief:
        from torchx_prof.report.render.json_documents import report_pieces

        for piece in report_pieces(report, args.brief):
            print(piece.decode(), end="")
        print()
    else:
        from torchx_prof.report.render.console import show
        from torchx_prof.report.render.text import render

        show(render(report, rows=args.top, full=args.full))
    if report.loaded.attempt is None and all(rank.status == "unreadable" for rank in report.job.ranks):
        raise BadInput(f"no file could be read. {report.job.ranks[0].reason}")
    if len(report.job.ranks) > _MOST_RANKS_FREED:
        _keep_until_exit(report)
    return 0 if report.complete else 1
