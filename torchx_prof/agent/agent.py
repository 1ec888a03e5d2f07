"""One process's agent: what it hears from the program moves the clock, and the clock moves the recorder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchx_prof.agent import gpu
from torchx_prof.agent.backends.backend import End
from torchx_prof.agent.channel import Channel
from torchx_prof.agent.hooks import endings
from torchx_prof.agent.recorder import Recorder
from torchx_prof.agent.steps.counter import NEVER, StepCounter, parse_windows
from torchx_prof.agent.steps.rounds import Rounds
from torchx_prof.protocol import AgentConfig


class Agent:
    def __init__(self, config: AgentConfig, first_step_ended: Callable[[], None]) -> None:
        self.config = config
        self._first_step_ended: Callable[[], None] | None = first_step_ended
        self.channel = Channel(config.scratch, config.rank)
        self.channel.send("loaded")
        self.rounds = Rounds()
        self.recorder = Recorder(config, self.channel)
        windows = parse_windows(config.steps)
        self._first_start = windows[0].start
        self._exit_at = windows[-1].stop if config.after == "exit" else NEVER
        self.clock = StepCounter(min(self.recorder.next_due(-1), self._exit_at), self._decide, self._report)
        self._program_counts = False
        self._update_was_graphed = False
        self._ended = False

    def built(self, optimizer: Any) -> None:
        try:
            self.rounds.built(optimizer)
        except Exception as error:
            self.recorder.fail(error)
        self.begin()

    def begin(self) -> None:
        """The program is about to do its first step's work, if it has not yet."""
        if self.clock.due == 0 and not gpu.capturing():
            self.clock.begin()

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
        except Exception as error:
            self.recorder.fail(error)
            return
        if ended == 2:
            self._end_step_late()
        if ended:
            self.clock.tick()

    def step_called(self) -> None:
        if gpu.capturing():
            return
        if self._program_counts:
            self.clock.tick()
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
        if exception is not None:
            reason = f"an uncaught {exception}"
        else:
            reason = f"the program exited with code {code}" if code else "the program ended"
        self.recorder.finish(reason, clean=exception is None and not code, abrupt=code is not None)
        self.channel.send("exit", steps=self.clock.step, exception=exception)
        self.recorder.before_exit()

    def _hand_count_to_program(self) -> None:
        """The first call of `step()` ends step 0, whatever the optimizers have done before it."""
        self._program_counts = True
        counted = self.clock.step
        if counted == 0:
            self.clock.tick()
        elif 1 < counted < self._first_start:
            self.clock.step = 1
        elif counted > 1:
            self.channel.note(
                f"{counted} optimizer updates were counted as steps before the first torchx_prof.step(), and "
                "reached the window, so the count goes on from there; use a later window"
            )
            if self._update_was_graphed:
                self.clock.tick()

    def _end_step_late(self) -> None:
        recording = self.recorder.recording
        self.clock.tick()
        if recording or self.recorder.recording:
            step = self.clock.step
            self.channel.note(
                f"an optimizer that was expected in step {step - 1} did not run, so the mark of step {step} "
                "begins late; call torchx_prof.step() at the end of each step for exact marks"
            )

    def _decide(self, step: int) -> int:
        self.recorder.decide(step)
        if step == self._exit_at:
            endings.exit_when_released(self.channel)
        elif step > self._exit_at:
            # The program caught the SystemExit and went on.
            endings.exit_now()
        return min(self.recorder.next_due(step), self._exit_at)

    def _report(self, steps: int) -> None:
        if self._first_step_ended is not None:
            self._first_step_ended()
            self._first_step_ended = None
        if not self.recorder.recording:
            self.channel.send("progress", steps=steps)
