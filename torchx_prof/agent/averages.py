"""Logs the costliest operators of a torch window."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchx_prof.terminal import printable

_ROWS = 20
_NAME_WIDTH = 100


def _milliseconds(microseconds: float) -> str:
    return f"{microseconds / 1000:.3f} ms"


def _bytes(size: float) -> str:
    return f"{size / 2**20:.2f} MiB" if abs(size) >= 2**20 else f"{size / 2**10:.2f} KiB"


_TABLES = (
    ("CPU time", "cpu_time_total", _milliseconds),
    ("GPU time", "device_time_total", _milliseconds),
    ("CPU memory", "cpu_memory_usage", _bytes),
    ("GPU memory", "device_memory_usage", _bytes),
)


def log(averages: Iterable[Any], rank: int, steps: range) -> None:
    """`averages` is what `key_averages()` returns."""
    logger = logging.getLogger("torchx_prof")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    stand_in = logging.NullHandler() if _is_heard(logger) else logging.StreamHandler()
    logger.addHandler(stand_in)
    span = f"steps {steps.start}:{steps.stop}" if steps else "no whole step"
    try:
        for table in tables(averages):
            logger.info("torchx-prof: rank %d, %s, %s", rank, span, table)
    finally:
        logger.removeHandler(stand_in)


def tables(averages: Iterable[Any]) -> Iterator[str]:
    rows = [row for row in averages if not _is_range(row)]
    # Kernels repeat the GPU time of the operators that launched them, so they show only without those.
    operators = [row for row in rows if row.device_type.name == "CPU"]
    for title, field, unit in _TABLES:
        for candidates in (operators, rows):
            if used := [row for row in candidates if _read(row, f"self_{field}") > 0]:
                yield _table(title, used, field, unit)
                break


def _table(title: str, rows: list[Any], field: str, unit: Callable[[float], str]) -> str:
    whole = sum(_read(row, f"self_{field}") for row in rows)
    layout = "{:>14} {:>6} {:>14} {:>14} {:>8}  {}".format
    lines = [
        f"top operators by {title}",
        layout("self", "share", "self per call", "with children", "calls", "name"),
    ]
    for row in sorted(rows, key=lambda row: _read(row, f"self_{field}"), reverse=True)[:_ROWS]:
        own, name = _read(row, f"self_{field}"), printable(row.key).replace("\n", " ")[:_NAME_WIDTH]
        share = f"{own / whole:.1%}"
        lines.append(
            layout(unit(own), share, unit(own / row.count), unit(_read(row, field)), row.count, name)
        )
    return "\n".join(lines)


def _read(row: Any, field: str) -> float:
    # Before torch 2.4 the fields said `cuda`.
    return getattr(row, field if hasattr(row, field) else field.replace("device", "cuda"))


def _is_range(row: Any) -> bool:
    return getattr(row, "is_user_annotation", False) or row.key.startswith(("ProfilerStep", "[memory]"))


def _is_heard(logger: logging.Logger | None) -> bool:
    while logger is not None:
        if any(h.level <= logging.INFO and not isinstance(h, logging.NullHandler) for h in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False
