"""Fills a limited space: with what is unusual first, and then evenly."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TypeVar

_Item = TypeVar("_Item")


def choose(everything: Sequence[_Item], limit: int, *unusual: tuple[Iterable[_Item], int]) -> list[_Item]:
    """Each of `unusual` is candidates, the best first, and how many to take. The order is `everything`'s."""
    if len(everything) <= limit:
        return list(everything)
    known = set(everything)
    chosen: set[_Item] = set()
    for candidates, most in unusual:
        new = (item for item in candidates if item in known and item not in chosen)
        chosen.update(islice(new, min(max(most, 1), limit - len(chosen))))
    rest = [item for item in everything if item not in chosen]
    room = limit - len(chosen)
    chosen.update(rest[number * len(rest) // room] for number in range(room))
    return [item for item in everything if item in chosen]
