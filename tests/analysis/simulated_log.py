"""A synchronous job on a made-up clock, logged by the real agent's logger.

A rank's step is a list of parts. The rank then waits for the slowest. Stand-ins replace the sampling
thread, the readings and the clock.
"""

import contextlib
import random
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from torchx_prof.agent.watch import step_logger
from torchx_prof.agent.watch.sampler import Tally
from torchx_prof.analysis.history.analysis import HistoryAnalysis
from torchx_prof.analysis.history.model import History
from torchx_prof.node.watch.thinning import thin
from torchx_prof.rundir import step_log

MIB, GIB = 2**20, 2**30
FORWARD, WAIT = "train.py:20 in forward", "train.py:61 in main"


class Part(NamedTuple):
    seconds: float
    line: str = FORWARD
    phase: str | None = None  # a timed one, or `evaluation`
    waits: bool = False
    starved: bool = False


class _Timers:
    def __init__(self, failed):
        self.thread, self.evaluates, self.collected = 0, False, 0
        self.spent = dict.fromkeys(("data", "checkpoint", "compile"), 0)

    def install(self):
        pass

    def gc_ns(self):
        return self.collected


class _Sampler:
    def __init__(self, *_):
        self.alarm, self.tally, self.wanted, self.delay_ns = self, None, False, 10**9

    def ring_in(self, delay_ns):
        self.delay_ns = delay_ns
        return True

    def follow_this_thread(self):
        pass


class SimulatedJob:
    """`parts(rank, step)` gives a rank's own work, and `memory(rank, step)` its host and GPU bytes."""

    def __init__(
        self, parts, ranks=4, seed=0, memory=None, gpu=False, transfer=lambda step: 0.002, profiled=()
    ):
        self.parts, self.transfer, self.profiled, self.gpu = parts, transfer, profiled, gpu
        self.memory = memory or (lambda rank, step: (GIB, 0))
        self.random, self.now_ns, self.step = random.Random(seed), 0, 0
        self.batches = [[] for _ in range(ranks)]
        self.on_batch = lambda batch: self.batches[batch.rank].append(batch)
        self._waited, self._rank, self._flushed_ns = [0] * ranks, 0, 0
        with self._patched():
            channel = SimpleNamespace(send=self._hear, note=self._fail)
            self._loggers = [step_logger.StepLogger(channel, lambda n=n: n) for n in range(ranks)]

    def _fail(self, text):
        raise AssertionError(text)

    def _hear(self, event):
        batch = event.batch
        batch.host, batch.memory_limit, batch.gpu = f"node{batch.rank // 2}", 64 * GIB, self.gpu
        self.on_batch(batch)

    @contextlib.contextmanager
    def _patched(self):
        def take(step, elapsed_ns):
            host, gpu = self.memory(self._rank, step)
            waited = self._waited[self._rank] // 1000
            return step_log.Reading(
                step, elapsed_ns // 1000, waited, host, host, gpu, gpu, 80 * GIB * self.gpu
            )

        stand_ins = {"PhaseTimers": _Timers, "StallSampler": _Sampler, "readings": SimpleNamespace(take=take)}
        with mock.patch.multiple(step_logger, monotonic_ns=lambda: self.now_ns, **stand_ins):
            yield

    def run(self, steps):
        with self._patched():
            for _ in range(steps):
                self._run_step()
                if self.now_ns - self._flushed_ns >= 10**9:
                    self._flush()
            self._flush()
        return self

    def _flush(self):
        self._flushed_ns = self.now_ns
        for logger in self._loggers:
            logger.flush()

    def _run_step(self):
        work = [self.parts(rank, self.step) for rank in range(len(self._loggers))]
        own = [sum(part.seconds for part in parts) for parts in work]
        length = max(own) + self.transfer(self.step)
        self.now_ns += int(length * 1e9)
        for rank, logger in enumerate(self._loggers):
            self._rank = rank
            if self.step in self.profiled:
                logger.step_is_profiled()
            self._live(logger, [*work[rank], Part(length - own[rank], WAIT, waits=True)], length)
            logger.step_ended(self.step)
        self.step += 1

    def _live(self, logger, parts, length):
        timers, sampler = logger._timers, logger._sampler
        for part in parts:
            ns = int(part.seconds * 1e9)
            self._waited[self._rank] += ns * part.starved
            timers.evaluates |= part.phase == "evaluation"
            timers.collected += ns * (part.phase == "gc")
            if part.phase in timers.spent:
                timers.spent[part.phase] += ns
        if sampler.delay_ns < length * 1e9 and logger._wants_samples():
            sampler.tally = self._sample(parts, sampler.delay_ns / 1e9, length)

    def _sample(self, parts, since, length):
        """As seldom as the real sampler looks at a busy thread."""
        tally, interval = Tally(), max(0.04, length / 200)
        moment = since + self.random.uniform(0, interval)
        while moment < length:
            start = 0
            for part in parts:
                if (start := start + part.seconds) > moment:
                    break
            (tally.waiting if part.waits else tally.working)[part.line] += int(interval * 1e9)
            tally.in_phases[part.phase, part.line] += part.phase in ("data", "checkpoint")
            tally.cpu_wait += int(interval * 1e9) * part.starved
            tally.count += 1
            moment += interval * self.random.uniform(0.5, 1.5)
        tally.in_phases = +tally.in_phases
        return tally if tally.count else None

    def analysis(self, thinned=False, windows=()):
        """It takes the batches apart."""
        logs = [log for batches in self.batches for log in step_log.join_batches(batches)]
        return HistoryAnalysis(History(map(thin, logs) if thinned else logs), list(windows))

    def findings(self, **options):
        return self.analysis(**options).with_findings([], whole_run=True)


def healthy(seed, step_s=0.1, jitter=0.05, checkpoint_every=0, evaluate_every=0):
    """The `parts` of a job that has no fault. Its first steps are slow."""
    noise = random.Random(seed)

    def parts(rank, step):
        warming = 30 if step == 0 else 3 if step < 4 else 1
        found = [
            Part(step_s * 0.03, "data.py:9 in __getitem__", "data"),
            Part(step_s * 0.4 * warming * noise.lognormvariate(0, jitter)),
            Part(step_s * 0.57 * noise.lognormvariate(0, jitter), WAIT, waits=True),
        ]
        if checkpoint_every and step and not step % checkpoint_every and rank == 0:
            found[:0] = [Part(step_s, "io.py:5 in dump", "checkpoint"), Part(8 * step_s, "io.py:7 in dump")]
        if evaluate_every and step % evaluate_every == evaluate_every // 2:
            found.insert(0, Part(30 * step_s, FORWARD, "evaluation"))
        return found

    return parts


def with_fault(parts, part, when):
    """Adds a part at the start of the steps for which `when(rank, step)` holds."""
    return lambda rank, step: [part] * bool(when(rank, step)) + parts(rank, step)
