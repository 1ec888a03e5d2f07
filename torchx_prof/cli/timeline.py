"""`torchx-prof timeline`: all ranks on one clock, for Perfetto."""

from __future__ import annotations

import argparse
from pathlib import Path

from torchx_prof.cli.reading_flags import add_paths, add_reading_options, load, progress_bar
from torchx_prof.errors import BadInput
from torchx_prof.notation import RANK_SPAN, STEP_SPAN, parse_span
from torchx_prof.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="a .json or .json.gz file")
    parser.add_argument("--ranks", default="all", help="such as 0,8-15 (default: all)")
    parser.add_argument(
        "--steps", default="all", help="such as 12, or 10:12 for steps 10 and 11 (default: all)"
    )
    add_reading_options(parser)


def run(args: argparse.Namespace) -> int:
    ranks = _selection("--ranks", args.ranks, RANK_SPAN, "0,8-15")
    steps = _selection("--steps", args.steps, STEP_SPAN, "10:12,20")
    report = load(args.paths, args)
    from torchx_prof.report.render.timeline import write_timeline

    with progress_bar("Writing") as progress:
        written = write_timeline(report, Path(args.output), ranks, steps, args.nsys, progress)
    for line in [*report.problems(), *written.warnings]:
        say(line)
    say(f"wrote {written.events:,} events to {args.output}, aligned by {report.clocks.basis}")
    say("open it at https://ui.perfetto.dev")
    return 0 if report.complete and not written.warnings else 1


def _selection(option: str, text: str, separator: str, example: str) -> list[range] | None:
    if text == "all":
        return None
    spans = [parse_span(part, separator) for part in text.split(",")]
    if not all(spans):
        raise BadInput(f"{option} is {text!r}. Give `all`, or a list such as {example}.")
    return list(filter(None, spans))
