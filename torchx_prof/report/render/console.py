"""Terminal output that the report and the diff share. Names enter as `Text`, never as markup."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from torchx_prof.terminal import printable

PIPED_WIDTH = 120
BLANK = Text()
TABLE_TITLES = {
    "kernels": "Kernel",
    "graphs": "CUDA graph",
    "operators": "Operator",
    "ranges": "Range",
    "cuda_calls": "CUDA call",
    "copies": "Copy or memset",
}
_MAX_CHARACTERS = 2000


def safe(text: str, style: str = "") -> Text:
    return Text(printable(text[:_MAX_CHARACTERS]).replace("\n", "\\n"), style)


def plain(parts: Iterable[RenderableType]) -> str:
    """Sentences stay on one line each, for logs and grep."""
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=PIPED_WIDTH,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
        markup=False,
        emoji=False,
    )
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def show(parts: Iterable[RenderableType]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stdout.isatty():
        print(plain(parts))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    for part in parts:
        console.print(part)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """The first column holds names, and alone gives way on a narrow terminal."""
    grid = Table(box=None, pad_edge=False, header_style="bold", expand=True)
    grid.add_column(headings[0], no_wrap=True, overflow="crop", ratio=1)
    for heading in headings[1:]:
        grid.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        grid.add_row(*map(safe, row))
    return grid


def kernel_label(name: str) -> str:
    """Drops what most kernel names share, so that what differs fits a column."""
    for noise in ("void ", "at::native::", "(anonymous namespace)::"):
        name = name.replace(noise, "")
    return name
