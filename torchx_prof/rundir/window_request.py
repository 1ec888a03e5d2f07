"""Asks a running job for a window. `torchx-prof capture` and the job's own trigger both do it this way."""

from __future__ import annotations

import itertools
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from torchx_prof.errors import RunFailed
from torchx_prof.notation import STEP_SPAN, spell_span
from torchx_prof.rundir import mailbox, pulse, typed
from torchx_prof.rundir.atomic import create_json, read_json
from torchx_prof.rundir.status import Origin

DEFAULT_STEPS = 5
# A node's next poll, an agent's next look for orders, and time for a slow file system.
_LEAD_S = pulse.INTERVAL_S + 1.0 + 1.5
# The running step, the one in which an agent hears, and the one in which the profiler starts.
_LEAD_STEPS = 3
# nsys needs about this long between two windows.
_GAP_S = 2.0
# A request waits this long at most for a planned window in its way.
_LONGEST_DELAY_S = 60.0


@dataclass
class WindowRequest:
    window: int
    start: int
    stop: int
    origin: Origin

    @property
    def steps(self) -> range:
        return range(self.start, self.stop)

    def __str__(self) -> str:
        return f"window {self.window} (steps {spell_span(self.steps, STEP_SPAN)})"


class Pace(NamedTuple):
    step: int  # the furthest rank's, `age_s` ago
    age_s: float
    step_s: float

    def steps_in(self, seconds: float) -> int:
        return math.ceil(seconds / max(self.step_s, 1e-7))


def latest_request(watch: Path) -> WindowRequest | None:
    """Raises OSError."""
    return typed.or_none(WindowRequest, mailbox.read(watch)[mailbox.WINDOW])


def choose_steps(pace: Pace, count: int, planned: list[range], exits: bool) -> tuple[range, int | None]:
    """The first steps that every node hears of in time, and the planned window that delayed them, if any."""
    earliest = start = pace.step + pace.steps_in(pace.age_s + _LEAD_S) + _LEAD_STEPS
    gap, in_the_way = pace.steps_in(_GAP_S) + 1, None
    for index, window in enumerate(planned):
        if window.start - gap < start + count and start < window.stop + gap:
            start, in_the_way = window.stop + gap, index
    if in_the_way is not None and start - earliest > max(pace.steps_in(_LONGEST_DELAY_S), 2 * count):
        raise RunFailed(
            f"the job is at step {pace.step}, and its planned window {in_the_way} covers steps "
            f"{spell_span(planned[in_the_way], STEP_SPAN)}. Read that with `report --window {in_the_way}` "
            "once it is saved, or ask again then."
        )
    if exits and start + count > planned[-1].stop:
        raise RunFailed(
            f"the job is at step {pace.step}, and after=exit ends it at step {planned[-1].stop}, before "
            "another window could be recorded. Read its planned windows with `report`."
        )
    return range(start, start + count), in_the_way


def post(watch: Path, steps: range, origin: Origin, planned: int, step_now: int) -> WindowRequest:
    """Raises RunFailed while another request is under way, and OSError."""
    with open(mailbox.open_to_write(watch), "r+b", buffering=0) as file:
        latest = latest_request(watch)
        if latest is not None and latest.stop > step_now:
            raise _busy(latest, step_now)
        for window in itertools.count(latest.window + 1 if latest else planned):
            request = WindowRequest(window, steps.start, steps.stop, origin)
            # Of two at once, only one creates this file, on any file system.
            if create_json(claim := watch / f"window-{window}.json", asdict(request)):
                break
            other = typed.or_none(WindowRequest, read_json(claim))
            # Otherwise whoever made it died before writing to the mailbox.
            if other is None or other.stop > step_now:
                raise _busy(other, step_now)
        mailbox.write(file.fileno(), mailbox.WINDOW, request)
    return request


def _busy(other: WindowRequest | None, step_now: int) -> RunFailed:
    if other is None:
        return RunFailed("another capture was asked for at this moment. Ask again once it is over.")
    return RunFailed(
        f"another capture is under way: {other}, and the job is at step {step_now}. Read that with "
        f"`report --window {other.window}` once it is saved, or ask again then."
    )
