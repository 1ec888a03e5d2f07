"""What differs between two runs."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct


class Change(Struct, gc=False):
    name: str
    before_ns: int | None  # None where a run lacks the name
    after_ns: int | None
    change_ns: int
    change_pct: float | None


def change(name: str, before: int | None, after: int | None) -> Change:
    difference = (after or 0) - (before or 0)
    return Change(name, before, after, difference, round(100 * difference / before, 2) if before else None)


def changes(before: Mapping[str, int], after: Mapping[str, int]) -> list[Change]:
    """The largest first, whichever way it goes."""
    rows = (change(name, before.get(name), after.get(name)) for name in before.keys() | after.keys())
    return sorted(rows, key=lambda row: (-abs(row.change_ns), row.name))
