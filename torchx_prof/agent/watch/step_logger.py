"""Times each step, decides which steps get stack samples, and sends it all to the supervisor in batches."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns

from torchx_prof import protocol
from torchx_prof.agent import gpu
from torchx_prof.agent.channel import Channel
from torchx_prof.agent.hooks import signals
from torchx_prof.agent.watch import readings
from torchx_prof.agent.watch.sampler import StallSampler, Tally
from torchx_prof.agent.watch.timers import PhaseTimers
from torchx_prof.agent.watch.usual_step import UsualStep
from torchx_prof.rundir import step_log
from torchx_prof.rundir.step_log import LONG, PROFILED, ROW_LENGTH, SET_UP, USUAL, Batch, LongStep

_Phases = tuple[int, ...]  # in the order of TIMED_PHASES
_SECOND_NS = 10**9
_NEVER_NS = 10**17
# Setting the alarm is half of a step's cost, so shorter steps share one setting.
_ALARM_SLACK_NS = 5_000_000
_MOST_ROWS = 128  # in a batch
# Each new pace is sampled for this long, and for at least two steps. A slowdown is then placed by comparing
# two paces. After the first few, one is sampled every five minutes at most, unless it is by far the slowest.
_PACE_SAMPLING_NS = 4 * _SECOND_NS
_FREE_PACES = 4
_PACE_PAUSE_NS = 300 * _SECOND_NS
_FAR_SLOWER = 1.25
# Readings are at most this far apart, and closer while the run is young.
_READING_PAUSE_NS = 10 * _SECOND_NS
_READING_STEPS = 5


class StepLogger:
    """No method raises an error of its own: it costs the log, and leaves the windows."""

    def __init__(self, channel: Channel, rank: Callable[[], int]) -> None:
        self._channel, self._rank = channel, rank
        self._off = False
        self._batch = Batch(-1, f"{os.getpid()}.{os.urandom(2).hex()}", 0)
        self._sending = threading.Lock()
        # A row for each step, in nanoseconds. They stand end to end, since tuples would feed the collector.
        self._values: list[int] = []
        self._usual = UsualStep()
        self._kind = SET_UP
        self._started = self._began = monotonic_ns()
        self._steps = self._gc_ns = 0
        self._usual_phases: _Phases = (0, 0, 0, 0)
        self._evaluated = False
        self._last_long = self._expected_long = -1
        self._paces = self._pace_sampled_at = self._slowest_pace_ns = 0
        self._sample_until_ns = self._sample_until_steps = 0
        self._usual_tally, self._usual_steps = Tally(), range(0)
        self._read_at_steps, self._read_at_ns = _READING_STEPS, 0
        self._was_wanted, self._rearm_at = False, 0
        self._timers = PhaseTimers(self._fail)
        self._sampler: StallSampler | None = None
        try:
            self._timers.install()
            self._start_sampler()
        except Exception as error:
            self._fail(error)

    @property
    def thread(self) -> int:
        """The one that trains."""
        return self._timers.thread

    @property
    def idle_ns(self) -> int | None:
        """Since the last step ended."""
        return monotonic_ns() - self._began if self._steps and not self._off else None

    def step_is_profiled(self) -> None:
        """The step now running has the profiler's cost in it."""
        if self._kind == USUAL:
            self._kind = PROFILED
        if self._sampler is not None and not self._off:
            # The window has a sampler of its own, which must be the first to get the GIL after a long call.
            self._sampler.wanted, self._was_wanted, self._rearm_at = False, False, 0
            self._sampler.alarm.ring_in(_NEVER_NS)

    def step_ended(self, step: int) -> None:
        if self._off:
            return
        try:
            self._log(step)
        except Exception as error:
            self._fail(error)

    def flush(self) -> None:
        """From any thread."""
        if not self._off and self._sending.acquire(blocking=False):
            try:
                self._send()
            except Exception as error:
                self._fail(error)
            finally:
                self._sending.release()

    def renumber(self) -> None:
        """The steps so far turn out not to have been steps, so the log begins again."""
        self.flush()
        self._batch = Batch(-1, f"{self._batch.process}+", 0)

    def close(self) -> None:
        self.flush()
        self._off = True
        if self._sampler is not None:
            self._sampler.stop()

    def disown(self) -> None:
        """In a forked child. The alarm is shared with the parent, and must stay as it is."""
        self._off = True
        self._timers.remove()

    def _log(self, step: int) -> None:
        """It is one function because it runs cold, at a microsecond for each call that it makes."""
        now, timers, sampler, kind = monotonic_ns(), self._timers, self._sampler, self._kind
        assert sampler is not None
        length, self._began, self._kind = now - self._began, now, USUAL
        spent, gc_ns = timers.spent, timers.gc_ns()
        phases: _Phases = (spent["data"], gc_ns - self._gc_ns, spent["checkpoint"], spent["compile"])
        spent["data"] = spent["checkpoint"] = spent["compile"] = 0
        self._gc_ns = gc_ns
        if min(phases) < 0 or max(phases) > length:
            phases = tuple(ns if 0 <= ns <= length else 0 for ns in phases)
        tally, sampler.tally = sampler.tally, None
        self._steps += 1
        usual_ns = self._usual.length_ns
        if kind == USUAL and self._usual.add(length):
            kind = LONG
            self._log_long_step(step, length, usual_ns, phases, tally or Tally())
        elif kind == USUAL:
            self._usual_phases = phases
            if tally is not None and self._sample_until_steps:
                self._usual_tally.add(tally)
                self._usual_steps = range(self._usual_steps.start if self._usual_steps else step, step + 1)
        self._evaluated, timers.evaluates = timers.evaluates, False
        self._values += (step, 1, kind, length, *phases)
        if self._steps >= self._read_at_steps or now >= self._read_at_ns:
            self._take_reading(step, now)
        if timers.thread != get_ident():
            timers.thread = get_ident()
            sampler.follow_this_thread()
        if self._usual.pace_is_new or self._sample_until_steps:
            self._plan_pace_samples(now)
        sampler.wanted = wanted = bool(self._sample_until_steps) or step + 1 == self._expected_long
        if wanted == self._was_wanted and (wanted or now < self._rearm_at):
            return
        self._was_wanted, self._rearm_at = wanted, now + _ALARM_SLACK_NS
        if not sampler.alarm.ring_in(0 if wanted else (self._usual.limit_ns or _SECOND_NS) + _ALARM_SLACK_NS):
            # The program has closed every descriptor.
            sampler.stop()
            self._start_sampler()
            self._was_wanted, self._rearm_at = False, 0

    def _start_sampler(self) -> None:
        self._sampler = StallSampler(self._timers, self._wants_samples, self._flush_if_stalled, self._fail)

    def _log_long_step(self, step: int, length: int, usual_ns: int, phases: _Phases, tally: Tally) -> None:
        more = [max(ns - usual, 0) // 1000 for ns, usual in zip(phases, self._usual_phases, strict=True)]
        # A program may put a frozen model into evaluation mode in every step.
        evaluates = (self._timers.evaluates and not self._evaluated) or 2 * tally.evaluating > tally.count
        samples, usual_us = tally.to_samples(), usual_ns // 1000
        self._batch.long_steps.append(
            LongStep(step, length // 1000, usual_us, more, samples, tally.cpu_wait // 1000, evaluates)
        )
        # A pause early in a step may be over before the step overruns. So the next one is awaited.
        self._expected_long = 2 * step - self._last_long if self._last_long >= 0 else -1
        self._last_long = step

    def _take_reading(self, step: int, now: int) -> None:
        self._read_at_steps = self._steps + max(_READING_STEPS, self._steps // 16)
        self._read_at_ns = now + _READING_PAUSE_NS
        self._batch.readings.append(readings.take(step, now - self._started))

    def _plan_pace_samples(self, now: int) -> None:
        usual = self._usual
        if usual.pace_is_new and (
            self._paces < _FREE_PACES
            or now - self._pace_sampled_at > _PACE_PAUSE_NS
            or usual.length_ns > _FAR_SLOWER * self._slowest_pace_ns
        ):
            usual.pace_is_new, self._slowest_pace_ns = False, max(self._slowest_pace_ns, usual.length_ns)
            self._paces += not self._sample_until_steps
            self._pace_sampled_at = now
            self._sample_until_ns, self._sample_until_steps = now + _PACE_SAMPLING_NS, self._steps + 2
        elif now >= self._sample_until_ns and self._steps >= self._sample_until_steps:
            self._sample_until_steps = 0

    def _wants_samples(self) -> bool:
        return self._kind == USUAL and self._usual.limit_ns is not None

    def _flush_if_stalled(self) -> None:
        """This step may never end, and `status` must know when it began."""
        if self._values and monotonic_ns() - self._began >= _SECOND_NS:
            self.flush()

    def _send(self) -> None:
        batch, idle_ns = self._batch, monotonic_ns() - self._began
        values = _take(self._values)
        if not values:
            return
        steps = zip(*[iter(values)] * ROW_LENGTH, strict=True)
        rows = step_log.merge_rows(steps, step_log.width_for(len(values) // ROW_LENGTH, _MOST_ROWS))
        for row in rows:
            row[step_log.TIME :] = [(ns + 500) // 1000 for ns in row[step_log.TIME :]]
        if batch.rank < 0:
            batch.rank = self._rank()
        batch.serial += 1
        sent = Batch(batch.rank, batch.process, batch.serial, gpu=gpu.in_use())
        sent.rows = list(map(step_log.trimmed, rows))
        sent.long_steps, sent.readings = _take(batch.long_steps), _take(batch.readings)
        if sampled := self._usual_steps:
            tally, self._usual_tally, self._usual_steps = self._usual_tally, Tally(), range(0)
            sent.usual_samples = [step_log.UsualSamples(sampled[0], sampled[-1], tally.to_samples())]
        self._channel.send(protocol.Logged(sent, idle_ns // 1000))

    def _fail(self, error: Exception) -> None:
        if signals.raised_by_handler(error):
            raise error
        self._off = True
        with contextlib.suppress(Exception):
            self._timers.remove()
            if self._sampler is not None:
                self._sampler.stop()
        self._channel.note(f"the step log is off, and training goes on ({type(error).__name__}: {error})")


def _take(items: list) -> list:
    """Empties a list to which the training thread may be adding."""
    taken = items[:]
    del items[: len(taken)]
    return taken
