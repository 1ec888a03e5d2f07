"""What a rank's own timers and stack samples say that it did with some lost time."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torchx_prof.analysis.blame.where import Where
from torchx_prof.analysis.findings import advice
from torchx_prof.rundir.step_log import Samples

# A cause must hold this share of the lost time.
EXPLAINED = 0.5
CPU_ADVICE = "Other threads or processes take its CPUs. Ask for more CPUs, or use fewer loader workers."


class Cause(NamedTuple):
    phase: str | None = None
    source: str | None = None
    lacks_cpu: bool = False

    @property
    def where(self) -> Where:
        return Where(range=self.phase, source=self.source, phase=self.phase)

    @property
    def key(self) -> tuple[str, str]:
        """The same for one cause, at whichever of a function's lines it is seen."""
        if self.phase:
            return "phase", self.phase
        return ("function", function_of(self.source)) if self.source else ("cpu" * self.lacks_cpu, "")

    @property
    def words(self) -> str:
        words = [f"in `{self.phase}`"] * bool(self.phase) + [f"at {self.source}"] * bool(self.source)
        return " ".join(words) or "waiting for a CPU" * self.lacks_cpu

    @property
    def advice(self) -> str | None:
        return CPU_ADVICE if self.lacks_cpu else advice.for_place(self.where)


def function_of(source: str) -> str:
    """`train.py:42 in save` without its line."""
    place, _, function = source.rpartition(" in ")
    return f"{place.rpartition(':')[0]} in {function}"


def summed(parts: Iterable[Samples]) -> Samples:
    working: collections.Counter[str] = collections.Counter()
    waiting: collections.Counter[str] = collections.Counter()
    whole = Samples()
    for part in parts:
        working.update(part.working)
        waiting.update(part.waiting)
        whole.count += part.count
        whole.phase_lines |= part.phase_lines
    whole.working, whole.waiting = dict(working), dict(waiting)
    return whole


def sampled_time(samples: Samples) -> int:
    return sum(samples.working.values()) + sum(samples.waiting.values())


def work_over(samples: Samples, time: float) -> dict[str, float]:
    """The work at each line in so much time, if it is spent as these samples were."""
    scale = time / max(sampled_time(samples), 1)
    return {line: us * scale for line, us in samples.working.items()}


def most_extra_work(now: Mapping[str, float], usual: Mapping[str, float]) -> tuple[str | None, float]:
    """The function whose work has grown most: its line that has, and the function's whole growth."""
    lines = {line: now.get(line, 0) - usual.get(line, 0) for line in {*now, *usual} if line}
    functions: collections.defaultdict[str, float] = collections.defaultdict(float)
    for line, extra in lines.items():
        functions[function_of(line)] += extra
    if not functions:
        return None, 0
    function = max(sorted(functions), key=functions.__getitem__)
    own = sorted(line for line in lines if function_of(line) == function)
    return max(own, key=lines.__getitem__), functions[function]


def phase_cause(extra: Mapping[str, float], lost: float, samples: Samples) -> Cause | None:
    phase = max(extra, key=extra.__getitem__, default=None)
    if phase is None or extra[phase] < EXPLAINED * lost:
        return None
    return Cause(phase, samples.phase_lines.get(phase))


def commonest(causes: Iterable[Cause]) -> Cause:
    """Prefers one that has a line."""
    counts = collections.Counter(causes)
    keys = collections.Counter(cause.key for cause in counts.elements())
    return max(counts, key=lambda c: (keys[c.key], c.source is not None, counts[c]), default=Cause())
