"""The `slowdown` of a run: from which step, by how much, on which ranks, and where."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from torchx_prof.analysis.findings.finding import Evidence, Finding
from torchx_prof.analysis.history import causes
from torchx_prof.analysis.history.causes import EXPLAINED, Cause
from torchx_prof.analysis.history.levels import SlowStretch, slow_stretch
from torchx_prof.analysis.history.model import History, RankHistory, phases_per_step, quantile
from torchx_prof.analysis.units import duration, percent
from torchx_prof.rundir.step_log import COUNT, FIRST, TIME, Reading, Samples

# How much longer steps must be: with a GPU, without one, and where the job's own trigger has fired.
_SLOWER, _SLOWER_WITHOUT_GPU, _SLOWER_IF_TRIGGERED = 1.1, 1.2, 1.05
_LEAST_US = 1000
# How long it must have lasted, if it still does and if it has passed. One that has passed must also matter.
_LASTING_US, _PASSED_US, _PASSED_SHARE = 2e6, 10e6, 0.02
_FEWEST_SAMPLES = 15
# "1449% longer" is hard to picture.
_SAID_AS_TIMES = 3
# The agent takes this many overruns in a row for the new usual.
_FIRST_OVERRUNS = 3
_CAPTURE = "Record some of these steps with `torchx-prof capture`, or launch with `slow_trigger`."


@dataclass
class Slowdown:
    steps: range
    before_us: float
    during_us: float
    exact: bool  # whether its first step is
    gradual: bool
    lasts: bool  # to the end of the log
    ranks: list[int]
    cause: Cause
    # It began with a window, and nothing in the program explains it.
    is_the_profilers: bool = False

    @property
    def extra_us(self) -> float:
        return self.during_us - self.before_us


def find_slowdown(history: History, triggered: bool) -> Slowdown | None:
    factor = _SLOWER_IF_TRIGGERED if triggered else _SLOWER if history.has_gpu else _SLOWER_WITHOUT_GPU
    rows = history.pacer.usual
    if (stretch := slow_stretch(rows, factor)) is None:
        return None
    lasts = stretch.rows.stop == len(rows)
    length = rows[stretch.rows.start : stretch.rows.stop, TIME].sum()
    matters = length >= _PASSED_US and stretch.lost_us >= _PASSED_SHARE * history.total_us
    long_enough = length >= _LASTING_US if lasts or triggered else matters
    if not long_enough or stretch.during_us - stretch.before_us < _LEAST_US:
        return None
    start, exact = _first_step(history.pacer, stretch)
    steps = range(start, history.steps.stop if lasts else int(rows[stretch.rows.stop, FIRST]))
    found = Slowdown(steps, stretch.before_us, stretch.during_us, exact, stretch.gradual, lasts, [], Cause())
    _blame(history, found)
    found.is_the_profilers = history.near_window(start, 3) and not (found.cause.phase or found.cause.source)
    return found


def _first_step(pacer: RankHistory, stretch: SlowStretch) -> tuple[int, bool]:
    """The first slow steps overran, and so have records of their own, which thinning keeps."""
    row = stretch.rows.start
    start, width = int(pacer.usual[row, FIRST]), int(pacer.usual[row - 1 : row + 1, COUNT].max())
    long = {step.step: step.time for step in pacer.log.long_steps}
    if width == 1:
        # Chance can add an overrun on either side of the first three.
        first, halfway = start, math.sqrt(stretch.before_us * stretch.during_us)
        while long.get(first - 1, 0) > halfway:
            first -= 1
        return first, True
    near = sorted(step for step in long if abs(step - start) <= width + _FIRST_OVERRUNS)
    runs = [step for step in near if long.keys() >= set(range(step, step + _FIRST_OVERRUNS))]
    return (runs[0], True) if runs else (start, False)


def _blame(history: History, slowdown: Slowdown) -> None:
    """The ranks that wait lose as much time, but in none of the program's own work."""
    # Of many healthy ranks, one stands out by chance.
    errors = 1.5 + math.sqrt(2 * math.log(max(len(history.ranks), 2)))
    found = {
        n: c for n, rank in history.ranks.items() if (c := _cause_on(rank, slowdown, errors)) is not None
    }
    for kind in ("phase", "function", "", "cpu"):
        if chosen := {rank: cause for rank, cause in found.items() if cause.key[0] == kind}:
            own_work = {rank for rank, cause in found.items() if cause.key[0] in ("function", "")}
            slowdown.ranks = sorted(own_work if kind == "function" else chosen)
            slowdown.cause = causes.commonest(chosen.values())
            return


def _cause_on(rank: RankHistory, slowdown: Slowdown, errors: float) -> Cause | None:
    slow, lost = slowdown.steps, slowdown.extra_us
    good, sampled = range(slow.start), rank.log.usual_samples
    if slowdown.gradual:
        # Around the latest samples, since no other part of it is like them.
        end = max((s.last + 1 for s in sampled if s.last in slow), default=slow.stop)
        slow = range(max(end - len(slow) // 5, slow.start), end)
    before, during = rank.usual_in(good), rank.usual_in(slow)
    if not len(before) or not len(during):
        return None
    if slowdown.gradual:
        lost = max(quantile(during) - quantile(before), 0.2 * lost)
    earlier, later = (
        causes.summed(s.samples for s in sampled if s.first in steps and s.last in steps)
        for steps in (good, slow)
    )
    usual = phases_per_step(before)
    extra = {phase: us - usual[phase] for phase, us in phases_per_step(during).items()}
    starved = _cpu_wait(readings := rank.log.readings, slow) - _cpu_wait(readings, good)
    cause = causes.phase_cause(extra, lost, later)
    cause = cause or _sampled_cause(earlier, quantile(before), later, quantile(during), lost, errors)
    # A thread that waits for a CPU is sampled at whatever line it has reached.
    if starved >= (0.8 if cause else EXPLAINED) * lost:
        return Cause(lacks_cpu=True)
    return cause


def _sampled_cause(
    earlier: Samples, before_us: float, later: Samples, during_us: float, lost: float, errors: float
) -> Cause | None:
    if min(earlier.count, later.count) < _FEWEST_SAMPLES:
        return None
    usual, now = causes.work_over(earlier, before_us), causes.work_over(later, during_us)

    def stands_out(was: float, is_now: float) -> bool:
        variance = sum(
            max(part * (whole - part), 0) / samples.count
            for part, whole, samples in ((was, before_us, earlier), (is_now, during_us, later))
        )
        return is_now - was >= max(EXPLAINED * lost, errors * math.sqrt(variance))

    was, is_now = sum(usual.values()), sum(now.values())
    line, extra = causes.most_extra_work(now, usual)
    if line is not None and is_now - was >= 0.4 * lost:
        function = causes.function_of(line)
        there = sum(us for other, us in usual.items() if causes.function_of(other) == function)
        if stands_out(there, there + extra):
            return Cause(source=line)
    return Cause() if stands_out(was, is_now) else None


def _cpu_wait(readings: list[Reading], steps: range) -> float:
    """For each step."""
    readings = [reading for reading in readings if reading.step in steps]
    waits = [
        (b.cpu_wait - a.cpu_wait) / (b.step - a.step)
        for a, b in itertools.pairwise(readings)
        if b.step > a.step
    ]
    return float(np.median(waits)) if waits else 0.0


def slowdown_finding(history: History, slowdown: Slowdown) -> Finding:
    steps, before, during = slowdown.steps, slowdown.before_us * 1000, slowdown.during_us * 1000
    start = f"{'' if slowdown.exact and not slowdown.gradual else 'about '}step {steps.start}"
    when = f"from {start} on" if slowdown.lasts else f"from {start} to step {steps[-1]}"
    change = f"grows from {duration(before)} to" if slowdown.gradual else "takes"
    text = f"Slowdown: {when}, a step {change} {duration(during)}"
    text += "" if slowdown.gradual else f" instead of {duration(before)}"
    if before and during >= _SAID_AS_TIMES * before:
        text += f", which is {during / before:,.1f} times as long."
    else:
        text += f", which is {percent(during - before, before)} longer."
    if place := " ".join(filter(None, [_on(history, slowdown.ranks), slowdown.cause.words])):
        text += f" The time is lost {place}."
    elif len(history.ranks) > 1:
        text += " No rank's own work is seen to take longer."
    lost = int(during - before)
    saves = lost if slowdown.lasts else lost * len(steps) // max(len(history.steps), 1)
    assumes = "the steps take as long as before" + (
        "" if slowdown.lasts else "; the saving is in the mean step"
    )
    evidence: dict[str, Evidence] = {
        "step_ns": int(during),
        "fastest_step_ns": int(before),
        "from_step": steps.start,
        "until_step": None if slowdown.lasts else steps.stop,
    }
    hint = slowdown.cause.advice or _CAPTURE
    return Finding(
        "slowdown", text, hint, lost, slowdown.ranks, evidence, saves, assumes, slowdown.cause.where
    )


def _on(history: History, ranks: list[int]) -> str:
    return f"by {who}" if (who := history.who(ranks)) else ""
