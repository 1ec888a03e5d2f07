"""One process's agent: it counts the program's steps, and calls the recorder at those that matter."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchx_prof import protocol
from torchx_prof.agent import gpu, process_groups
from torchx_prof.agent.backends.backend import Backend, End
from torchx_prof.agent.channel import Channel
from torchx_prof.agent.config import AgentConfig, launched_as
from torchx_prof.agent.hooks import endings
from torchx_prof.agent.recorder import Recorder
from torchx_prof.agent.steps import resumed
from torchx_prof.agent.steps.counter import StepCounter
from torchx_prof.agent.steps.rounds import Rounds
from torchx_prof.host.clock import SYSTEM_CLOCK, Clock
from torchx_prof.notation import parse_windows
from torchx_prof.schedule import NEVER

if TYPE_CHECKING:
    from torchx_prof.agent.watch.step_logger import StepLogger

BackendLoader = Callable[[AgentConfig, Channel, Clock], Backend | None]


def load_backend(config: AgentConfig, channel: Channel, clock: Clock) -> Backend | None:
    """None for a rank that only counts steps."""
    if config.backend == "nsys":
        from torchx_prof.agent.backends.nsys_backend import NsysBackend

        return NsysBackend(config, channel, clock)
    if config.backend == "torch":
        from torchx_prof.agent.backends.torch_backend import TorchBackend

        return TorchBackend(config, channel)
    return None


class Agent:
    def __init__(
        self,
        config: AgentConfig,
        first_step_ended: Callable[[], None],
        clock: Clock = SYSTEM_CLOCK,
        load: BackendLoader = load_backend,
    ) -> None:
        self.config = config
        self._first_step_ended: Callable[[], None] | None = first_step_ended
        self._clock = clock
        self.channel = Channel(config.scratch, config.rank, clock)
        self.channel.send(protocol.Loaded())
        self.rounds = Rounds()
        self.recorder = Recorder(config, self.channel, lambda: load(config, self.channel, clock))
        planned = parse_windows(config.steps)
        self._first_start = planned[0].start if planned else NEVER if config.steps == "none" else 0
        self._exit_at = planned[-1].stop if config.after == "exit" else NEVER
        self._log = self._start_log() if config.watch else None
        ended = self._log.step_ended if self._log else None
        self.counter = StepCounter(self._decide, self._report, ended, clock)
        # With `auto`, nothing is due until the first step has ended and shown its number.
        self._resumed = resumed.ResumedCount() if config.first_step == "auto" else None
        if self._resumed is None:
            self._count_from(int(config.first_step))
        self._program_counts = False
        self._update_was_graphed = False
        self._ended = False

    @property
    def training_thread(self) -> int | None:
        return self._log.thread if self._log else None

    @property
    def idle_ns(self) -> int | None:
        return self._log.idle_ns if self._log else None

    def built(self, optimizer: Any) -> None:
        try:
            self.rounds.built(optimizer)
            if self._resumed is not None:
                self._resumed.built(optimizer)
        except Exception as error:
            self.recorder.fail(error)
        self.begin()

    def begin(self) -> None:
        """The program is about to do its first step's work, if it has not yet."""
        if self.counter.due == self.counter.first and not gpu.capturing():
            self.counter.begin()

    def updated(self, optimizer: Any) -> None:
        if self._program_counts:
            return
        try:
            if gpu.capturing():
                self._update_was_graphed = True
                self.channel.note(
                    "the optimizer is captured in a CUDA graph, whose replays cannot be counted; "
                    "call torchx_prof.step() after each replay"
                )
                return
            ended = self.rounds.updated(optimizer)
            if self._resumed is not None:
                self._resumed.updated(optimizer)
        except Exception as error:
            self.recorder.fail(error)
            return
        if ended and self._resumed is not None:
            self._count_from_resumed(self._resumed)
        if ended == 2:
            self._end_step_late()
        if ended:
            self.counter.tick()

    def step_called(self) -> None:
        if gpu.capturing():
            return
        if self._program_counts:
            self.counter.tick()
        else:
            self._hand_count_to_program()

    def begin_range(self, name: str) -> End | None:
        self.begin()
        if (backend := self.recorder.marking) is not None:
            try:
                return backend.nested_range(str(name))
            except Exception as error:
                self.recorder.fail(error)
        return None

    def process_ends(self, exception: str | None, code: int | None) -> None:
        if self._ended:
            return
        self._ended = True
        if self._log is not None:
            self._log.close()
        if exception is not None:
            reason = f"an uncaught {exception}"
        else:
            reason = f"the program exited with code {code}" if code else "the program ended"
        self.recorder.finish(reason, clean=exception is None and not code, abrupt=code is not None)
        self.channel.send(protocol.Exit(self.counter.step, exception))
        self.recorder.before_exit()
        self.channel.drain()

    def disown(self) -> None:
        """In a forked child."""
        self.recorder.disown()
        if self._log is not None:
            self._log.disown()

    def _start_log(self) -> StepLogger:
        from torchx_prof.agent.watch.step_logger import StepLogger

        self._tell_collective_timeout()
        return StepLogger(self.channel, lambda: (launched_as(self.config) or self.config).rank)

    def _tell_collective_timeout(self) -> None:
        if self.config.watch and (seconds := process_groups.shortest_timeout_s()):
            self.channel.send(protocol.CollectiveTimeout(seconds))

    def _count_from(self, first: int) -> None:
        self.counter.first = self.counter.step = first
        self.recorder.start_at(first)
        # A job that has resumed past its windows still ends in order, after one step.
        self._exit_at = max(self._exit_at, first + 1)
        self.counter.due = min(self.recorder.next_due(first - 1), self._exit_at)

    def _count_from_resumed(self, count: resumed.ResumedCount) -> None:
        self._resumed, first = None, None
        with self.recorder.protected():
            first = count.first_step()
        if first is None:
            self.channel.note(resumed.UNKNOWN)
        self.channel.send(protocol.Numbered(first or 0))
        self._count_from(first or 0)

    def _hand_count_to_program(self) -> None:
        """The first call of `step()` ends the first step, whatever the optimizers have done before it."""
        self._program_counts = True
        if self._resumed is not None:
            self._count_from_resumed(self._resumed)
        counted = self.counter.step - self.counter.first
        if counted == 0:
            self.counter.tick()
        elif counted > 1 and self.counter.step < self._first_start:
            self.counter.step = self.counter.first + 1
            if self._log is not None:
                self._log.renumber()
        elif counted > 1:
            self.channel.note(
                f"{counted} optimizer updates were counted as steps before the first torchx_prof.step(), and "
                "reached the window, so the count goes on from there; use a later window"
            )
            if self._update_was_graphed:
                self.counter.tick()

    def _end_step_late(self) -> None:
        recording = self.recorder.recording
        self.counter.tick()
        if recording or self.recorder.recording:
            step = self.counter.step
            self.channel.note(
                f"an optimizer that was expected in step {step - 1} did not run, so the mark of step {step} "
                "begins late; call torchx_prof.step() at the end of each step for exact marks"
            )

    def _decide(self, step: int) -> int:
        was_profiling = self.recorder.profiling
        self.recorder.decide(step)
        if self._log is not None and (was_profiling or self.recorder.profiling):
            self._log.step_is_profiled()
        if step == self._exit_at:
            endings.exit_when_released(self.channel, self._clock)
        elif step > self._exit_at:
            # The program caught the SystemExit and went on.
            endings.exit_now()
        return min(self.recorder.next_due(step), self._exit_at)

    def _report(self, steps: int) -> None:
        if self._first_step_ended is not None:
            self._first_step_ended()
            self._first_step_ended = None
            self._tell_collective_timeout()
        if self._log is not None:
            self._log.flush()
        if not self.recorder.recording:
            self.channel.send(protocol.Progress(steps))
        if self.recorder.take_added_windows(steps):
            self.counter.due = min(self.counter.due, self.recorder.next_due(steps - 1))
