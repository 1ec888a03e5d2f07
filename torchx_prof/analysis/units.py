"""Figures and lists of ranks, as people read them."""

from __future__ import annotations

from collections.abc import Iterable

from torchx_prof.notation import RANK_SPAN, spans_of, spell_span

_MAX_SPANS = 6


def duration(ns: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if abs(ns) >= size * 0.9995:
            value = ns / size
            return f"{value:.{0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2}f} {unit}"
    return f"{ns:.0f} ns" if ns else "0"


def long_duration(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return plural(round(seconds / length), unit)
    return plural(round(seconds), "second")


def size(count: float) -> str:
    """Of so many bytes."""
    for unit, length in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= length:
            return f"{count / length:.{0 if count >= 99.95 * length else 1}f} {unit}"
    return f"{count:.0f} B"


def percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.0f}%" if whole else "0%"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def number_list(noun: str, numbers: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-7, 12`. It stays short however many there are."""
    ordered = sorted(set(numbers))
    spans = spans_of(ordered)
    text = ", ".join(spell_span(span, RANK_SPAN) for span in spans[:_MAX_SPANS])
    if more := sum(map(len, spans[_MAX_SPANS:])):
        text += f" and {more:,} more"
    return f"{noun}{'s' if len(ordered) > 1 else ''} {text}"


def shortened(text: str, width: int = 60) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
