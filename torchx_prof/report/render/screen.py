"""Fits the parts of a text onto one screen, and says what it had to leave out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from torchx_prof.report.render.console import PIPED_WIDTH, safe

HEIGHT, WIDTH = 40, PIPED_WIDTH
# In a text that is too long, one sentence may take so many lines.
_SENTENCE_LINES = 4
_ELLIPSIS = " ..."
_LEFT = "Left for --full: "


class Part:
    """`draw(n)` shows n of its items, such as rows or notes. `least` of them are shown at any cost."""

    def __init__(
        self, name: str, draw: Callable[[int], Iterable[RenderableType]], most: int = 1, least: int = 0
    ) -> None:
        self.name, self.most, self.least = name, most, min(least, most)
        self.draw = functools.cache(lambda count: list(draw(count)) if count else [])


def whole(parts: Iterable[Part]) -> list[RenderableType]:
    return [line for part in parts for line in part.draw(part.most)]


def fitted(parts: Sequence[Part], wishes: Iterable[tuple[Part, int]]) -> list[RenderableType]:
    """Each wish is for so many of a part's items. They are granted in turn, as far as there is room."""
    if _height(everything := whole(parts)) <= HEIGHT:
        return everything
    heights = functools.cache(lambda part, count: _height(map(_clipped, part.draw(count))))
    counts = {part: part.least for part in parts}
    # The last line says what was left out.
    room = HEIGHT - 1 - sum(heights(part, count) for part, count in counts.items())
    for part, wanted in wishes:
        for count in range(min(wanted, part.most), counts[part], -1):
            if (more := heights(part, count) - heights(part, counts[part])) <= room:
                counts[part], room = count, room - more
                break
    lines = [line for part, count in counts.items() for line in part.draw(count)]
    shown = list(map(_clipped, lines))
    cut = [part for part, count in counts.items() if part.draw(count) != part.draw(part.most)]
    gone = [part.name for part in cut if not counts[part]]
    shortened = [f"more {part.name}" for part in cut if counts[part]]
    return [*shown, safe(_left_out(gone + shortened + ["the ends of long lines"] * (shown != lines)), "dim")]


def _left_out(names: list[str]) -> str:
    for count in range(len(names), 0, -1):
        text = _LEFT + ", ".join(names[:count]) + (", and more." if names[count:] else ".")
        if len(text) <= WIDTH:
            break
    return text


def _height(lines: Iterable[RenderableType]) -> int:
    # A table's cells do not wrap.
    return sum(line.row_count + 1 if isinstance(line, Table) else _wrapped(str(line)) for line in lines)


@functools.lru_cache(256)
def _wrapped(sentence: str) -> int:
    """Whichever takes more lines: our wrapping between words, or a pager's at the edge."""
    if (cells := cell_len(sentence)) <= WIDTH:
        return 1
    return max(len(Text(sentence).wrap(Console(width=WIDTH), WIDTH)), math.ceil(cells / WIDTH))


def _clipped(line: RenderableType) -> RenderableType:
    if not isinstance(line, Text) or _wrapped(line.plain) <= _SENTENCE_LINES:
        return line
    length = _SENTENCE_LINES * WIDTH
    while _wrapped(line.plain[:length] + _ELLIPSIS) > _SENTENCE_LINES:
        length -= WIDTH // 4
    return Text(line.plain[:length] + _ELLIPSIS, line.style)
