"""Samples the training thread's stack, from a thread that sleeps until the alarm rings."""

from __future__ import annotations

import _thread
import collections
import random
import signal
import threading
import time
from collections.abc import Callable

from torchx_prof.agent import gpu
from torchx_prof.agent.source_lines import SourceLines, frame_of
from torchx_prof.agent.watch import readings
from torchx_prof.agent.watch.alarm import Alarm
from torchx_prof.agent.watch.timers import PhaseTimers
from torchx_prof.agent.watch.waiting import StackReader
from torchx_prof.rundir.step_log import Samples

# A sample costs a busy thread up to 0.6 ms, in handing the GIL over and back, and a blocked one nothing.
_BUSY_INTERVAL_S, _BLOCKED_INTERVAL_S = 0.04, 0.01
_LONGEST_INTERVAL_S = 1.0
_SECOND_LOOK_S = 0.002
_MOST_LINES = 6
_LONGEST_LINE = 200


class Tally:
    """What was seen in one step, or in several usual ones. Times are in nanoseconds."""

    def __init__(self) -> None:
        self.working: collections.Counter[str] = collections.Counter()
        self.waiting: collections.Counter[str] = collections.Counter()
        self.in_phases: collections.Counter[tuple[str, str]] = collections.Counter()
        self.count = self.evaluating = self.cpu_wait = 0

    def add(self, other: Tally) -> None:
        self.working.update(dict(other.working))
        self.waiting.update(dict(other.waiting))
        self.in_phases.update(dict(other.in_phases))
        self.count += other.count

    def to_samples(self) -> Samples:
        rarest_first = reversed(collections.Counter(dict(self.in_phases)).most_common())
        phase_lines = {phase: line for (phase, line), _ in rarest_first}
        return Samples(_largest(self.working), _largest(self.waiting), self.count, phase_lines)


def _largest(times: collections.Counter[str]) -> dict[str, int]:
    """The rest is summed under an empty name."""
    ordered = collections.Counter(dict(times)).most_common()
    kept = collections.Counter({line: ns // 1000 for line, ns in ordered[:_MOST_LINES]})
    kept[""] += sum(ns for _, ns in ordered[_MOST_LINES:]) // 1000
    return dict(+kept)


class StallSampler:
    """From the alarm until the step ends, it samples if `allowed`, and calls `meanwhile` each time."""

    def __init__(
        self,
        timers: PhaseTimers,
        allowed: Callable[[], bool],
        meanwhile: Callable[[], None],
        failed: Callable[[Exception], None],
    ) -> None:
        self._timers = timers
        self._allowed, self._meanwhile, self._failed = allowed, meanwhile, failed
        self._lines, self._stacks = SourceLines(), StackReader()
        # Not the module's own generator, whose numbers are the program's.
        self._random = random.Random()
        self.alarm = Alarm()
        # The training thread takes this as a step ends, and says whether to go on into the next.
        self.tally: Tally | None = None
        self.wanted = False
        self._stopped = False
        self.follow_this_thread()
        # Not a `threading.Thread`, which a program that joins all its threads would wait for.
        _thread.start_new_thread(self._run, ())

    def follow_this_thread(self) -> None:
        self._thread, self._native_id = threading.get_ident(), threading.get_native_id()
        self._cpu_clock = time.pthread_getcpuclockid(self._thread)

    def stop(self) -> None:
        self._stopped, self.wanted = True, False
        self.alarm.ring_in(0)

    def _run(self) -> None:
        # A signal that came here would not interrupt the program's own blocking call.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            while self.alarm.wait() and not self._stopped:
                self.wanted = True
                # The step may have ended just now.
                if self.alarm.has_rung():
                    self._sample_while_wanted()
        except OSError:
            # The training thread has ended, or the program has closed the alarm's descriptor.
            return
        except Exception as error:
            self._failed(error)

    def _sample_while_wanted(self) -> None:
        began = before = time.monotonic_ns()
        cpu, queued = time.clock_gettime_ns(self._cpu_clock), readings.cpu_wait_ns(self._native_id)
        interval_s = _BLOCKED_INTERVAL_S
        while True:
            # Uneven, so that samples do not fall on the same part of each step.
            time.sleep(interval_s * self._random.uniform(0.5, 1.5))
            if not self.wanted or self._stopped:
                return
            self._meanwhile()
            if not self._allowed():
                return
            if (tally := self.tally) is None:
                tally, began = Tally(), before
                self.tally = tally
            now = time.monotonic_ns()
            self._sample(tally, now - before)
            cpu, cpu_before = time.clock_gettime_ns(self._cpu_clock), cpu
            queued, queued_before = readings.cpu_wait_ns(self._native_id), queued
            tally.cpu_wait += queued - queued_before
            interval_s = _BUSY_INTERVAL_S if 4 * (cpu - cpu_before) > now - before else _BLOCKED_INTERVAL_S
            # A stall of minutes needs no more samples than one of seconds.
            interval_s = min(max(interval_s, (now - began) / 1e11), _LONGEST_INTERVAL_S)
            before = now

    def _sample(self, tally: Tally, stands_for_ns: int) -> None:
        if (frame := frame_of(self._thread)) is None:
            return
        line = (self._lines.describe(frame) or "")[-_LONGEST_LINE:]
        on_gpu = gpu.in_use()
        waits = self._stacks.may_wait(frame, on_gpu)
        tally.evaluating += self._stacks.evaluates(frame)
        if line and (phase := self._timers.inside):
            tally.in_phases[phase, line] += stands_for_ns
        instruction = frame.f_code, frame.f_lasti
        # The frame would keep the program's tensors alive.
        del frame
        if on_gpu and not waits:
            waits = self._spins_at(instruction)
        (tally.waiting if waits else tally.working)[line] += stands_for_ns
        tally.count += 1

    def _spins_at(self, instruction: tuple[object, int]) -> bool:
        """Any CUDA call may block, and CUDA waits by spinning. So a long, busy native call is no evidence."""
        cpu = time.clock_gettime_ns(self._cpu_clock)
        time.sleep(_SECOND_LOOK_S)
        frame = frame_of(self._thread)
        same = frame is not None and (frame.f_code, frame.f_lasti) == instruction
        return same and time.clock_gettime_ns(self._cpu_clock) - cpu > _SECOND_LOOK_S * 1e9 / 10
