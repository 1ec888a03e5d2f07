"""`torchx-prof diff`: compare two runs."""

from __future__ import annotations

import argparse
import math

from torchx_prof.cli.reading_flags import add_reading_options, load, row_count
from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", help="a run folder, a trace file or a folder of traces")
    parser.add_argument("after", metavar="B", help="the run to compare with it")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument("--html", metavar="FILE", help="also write a page that works offline")
    parser.add_argument(
        "--fail-above", metavar="PCT", help="exit with 1 if B's step is longer by more than this"
    )
    parser.add_argument("--top", type=row_count, default=5, metavar="N", help="rows per table (default: 5)")
    add_reading_options(parser)


def run(args: argparse.Namespace) -> int:
    limit = None if args.fail_above is None else _percentage(args.fail_above)
    before, after = (load([path], args) for path in (args.before, args.after))
    from torchx_prof.report.diff import diff
    from torchx_prof.report.render.json_documents import diff_document, encode_json

    comparison = diff(before, after)
    if args.html is not None:
        comparison.write_html(args.html)
        say(f"wrote {args.html}")
    if args.json:
        print(encode_json(diff_document(comparison, limit)).decode())
    else:
        from torchx_prof.report.render.console import show
        from torchx_prof.report.render.diff_text import render_diff

        show(render_diff(comparison, args.top))
    if limit is not None and (row := comparison.exceeding(limit)):
        raise RunFailed(f"the {row.name} is {row.change_pct:g}% longer, and --fail-above allows {limit:g}%.")
    for report in (comparison.before, comparison.after):
        if not report.complete:
            raise RunFailed(f"{report.name} is incomplete, so the comparison covers only a part of it.")
    return 0


def _percentage(text: str) -> float:
    try:
        limit = float(text.removesuffix("%"))
    except ValueError:
        limit = math.nan
    if not 0 <= limit < math.inf:
        raise BadInput(f"--fail-above is {text!r}. Give a percentage of 0 or more, such as 5.")
    return limit
