"""The `tensors` file: moments of the probed tensors, which merge exactly across microbatches and ranks."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torchx_prof.errors import BadInput

FORMAT = 1
STATISTICS = ("min", "max", "mean", "std", "l1_norm", "l2_norm", "amax", "non_finite")


class Key(NamedTuple):
    step: int
    layer: str
    tensor: str  # `activation`, `gradient` or `weight`
    parameter: str = ""  # which of a layer's weights


class Moments(NamedTuple):
    """All but `non_finite` describe the finite elements, so that one overflow does not hide the rest."""

    finite: int = 0
    non_finite: int = 0
    min: float = 0.0
    max: float = 0.0
    mean: float = 0.0
    squared_deviations: float = 0.0
    l1_norm: float = 0.0

    def merged(self, other: Moments) -> Moments:
        non_finite = self.non_finite + other.non_finite
        if not (self.finite and other.finite):
            return (self if self.finite else other)._replace(non_finite=non_finite)
        finite = self.finite + other.finite
        gap, share = other.mean - self.mean, other.finite / finite
        return Moments(
            finite,
            non_finite,
            min(self.min, other.min),
            max(self.max, other.max),
            self.mean + gap * share,
            self.squared_deviations + other.squared_deviations + gap * gap * self.finite * share,
            self.l1_norm + other.l1_norm,
        )

    def statistics(self) -> dict[str, float | None]:
        """None where a statistic is undefined. `std` has Bessel's correction, as torch's has."""
        values = {
            "min": self.min,
            "max": self.max,
            "mean": self.mean,
            "std": math.sqrt(self.squared_deviations / (self.finite - 1)) if self.finite > 1 else math.nan,
            "l1_norm": self.l1_norm,
            "l2_norm": math.sqrt(self.squared_deviations + self.finite * self.mean * self.mean),
            "amax": max(abs(self.min), abs(self.max)),
        }
        known = {
            name: value if self.finite and math.isfinite(value) else None for name, value in values.items()
        }
        return {**known, "non_finite": self.non_finite}


def write_file(path: str | os.PathLike[str], wanted: Sequence[str], moments: Mapping[Key, Moments]) -> None:
    rows = [{**key._asdict(), **value._asdict()} for key, value in moments.items()]
    with open(path, "w") as file:
        json.dump({"format": FORMAT, "statistics": list(wanted), "rows": rows}, file)


def merge_files(paths: Iterable[str | os.PathLike[str]]) -> list[dict[str, Any]]:
    """Rows of step, layer, tensor, count and the statistics asked for, as if all ranks' tensors were one.

    A weight that several ranks hold alike counts once. `non_finite` is added unasked if any is above 0.
    """
    wanted: set[str] = set()
    merged: dict[Key, Moments] = {}
    weights: set[tuple[Key, Moments]] = set()
    for path in paths:
        statistics, rows = _read_file(path)
        wanted.update(statistics)
        for key, moments in rows:
            if key.tensor == "weight":
                if (key, moments) in weights:
                    continue
                weights.add((key, moments))
            whole = key._replace(parameter="")
            merged[whole] = merged.get(whole, Moments()).merged(moments)
    if any(moments.non_finite for moments in merged.values()):
        wanted.add("non_finite")
    # Within a step, layers stay in the order in which they ran.
    return [
        {
            "step": key.step,
            "layer": key.layer,
            "tensor": key.tensor,
            "count": moments.finite + moments.non_finite,
            **{name: value for name, value in moments.statistics().items() if name in wanted},
        }
        for key, moments in sorted(merged.items(), key=lambda item: item[0].step)
    ]


def _read_file(path: str | os.PathLike[str]) -> tuple[list[str], list[tuple[Key, Moments]]]:
    try:
        with open(path, "rb") as file:
            data = json.load(file)
        if data["format"] > FORMAT:
            raise BadInput(
                f"{path} has format {data['format']}, and this release reads {FORMAT}. Upgrade it."
            )
        rows = [
            (
                Key(int(row["step"]), *(str(row[name]) for name in Key._fields[1:])),
                moments_from([row[name] for name in Moments._fields]),
            )
            for row in data["rows"]
        ]
        return [str(name) for name in data["statistics"]], rows
    except BadInput:
        raise
    except (OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        raise BadInput(f"{path} cannot be read as tensor statistics ({error!r}). Restore it.") from None


def moments_from(numbers: Sequence[float]) -> Moments:
    """`numbers` are in the order of the fields."""
    finite, non_finite, *rest = numbers
    if not finite:
        return Moments(non_finite=int(non_finite))
    return Moments(int(finite), int(non_finite), *map(float, rest))
