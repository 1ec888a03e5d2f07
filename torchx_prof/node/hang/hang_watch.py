"""A rank's part in the hang watch: it times the stall, answers requests, and may start the job's inquiry."""

from __future__ import annotations

import math

from torchx_prof.host.clock import Clock
from torchx_prof.node.capture.capture import Capture
from torchx_prof.node.hang.orders import CANCELLED, ExaminationOrder, InquiryOrder
from torchx_prof.node.hang.tools import HangTools, Work
from torchx_prof.node.task import Task
from torchx_prof.rundir.stack_request import StackRequest

_USUAL_STEPS = 10
# An agent tells of its steps once a second, so a shorter silence means nothing.
_LEAST_LIMIT_S = 3.0
# `scontrol suspend` stops the supervisor too, and that time is no stall.
_LONGEST_LOOK_S = 2.0
# Evidence takes this long at worst, and is wanted before torch ends a waiting rank.
_EVIDENCE_S = 45.0
# Rank 0 starts the inquiry. Each doubling of the rank waits this much longer, in case those below are dead.
_TAKE_OVER_S = 10.0
# The cause may change while the steps stand, so it is looked at again, ever more rarely.
_AGAIN, _MOST_LIMITS_APART = 1.5, 4
# `stacks` goes deeper on a rank that has stood this long, and for ten usual steps.
_STANDS_S = 5.0
# A cancel wakes a stopped rank, and the job may end one more step before it dies.
_LAST_GASP_S = 1.0
_RECORDING_S = 10.0


class HangWatch:
    def __init__(self, task: Task, capture: Capture, tools: HangTools, clock: Clock) -> None:
        self._task, self._capture, self._agents = task, capture, capture.agents
        self._tools, self._clock = tools, clock
        self.answer = b""  # to the latest request
        self.cancel_cause: str | None = None
        # The latest requests that this rank has heard of, has answered, and has ended a step after.
        self.heard = self.answered = self.resumed = 0
        self._heard_at = math.inf
        self._resuming: tuple[int, float] | None = None  # a request, and when a step after it was seen
        self._idle_s, self._looked_at, self._stepped_at = 0.0, clock.monotonic(), self._agents.stepped_at
        self._usual_s = 0.0
        self._examination: Work[bytes] | None = None
        self._inquiry: Work[int | None] | None = None
        self._recording: Work[int | None] | None = None  # of a pause
        # Of the present stall:
        self._inquire_at_s = self._longest_idle_s = 0.0
        self._verdict: int | None = None  # the request of the record that this rank's inquiry has saved

    @property
    def _limit_s(self) -> float:
        timeout_s = self._task.profile.hang_timeout
        return max(timeout_s, _USUAL_STEPS * self._usual_s, _LEAST_LIMIT_S) if timeout_s else math.inf

    @property
    def _evidence_after_s(self) -> float:
        """Earlier than the limit, where torch would end the job first."""
        if (timeout_s := self._agents.collective_timeout_s) is None or self._limit_s == math.inf:
            return self._limit_s
        early_s = max(timeout_s - _EVIDENCE_S, timeout_s / 4, 3 * self._usual_s, _LEAST_LIMIT_S)
        return min(self._limit_s, early_s)

    @property
    def _first_inquiry_s(self) -> float:
        return self._evidence_after_s + _TAKE_OVER_S * self._task.rank.bit_length()

    def poll(self, request: StackRequest | None, usual_step_s: float) -> None:
        self._usual_s = usual_step_s
        self._time_stall()
        if self._examination is not None and self._examination.is_done():
            self.answer, self.answered, self._examination = self._examination.result, self.heard, None
        if request is not None and request.number > self.heard and self._examination is None:
            self._hear(request)
        if self._inquiry is not None and self._inquiry.is_done():
            self._end_inquiry(self._inquiry)
        self._end_pause(self._clock.monotonic() - _LAST_GASP_S)
        if self._inquiry is None and self._capture.program_runs and not self._capture.interrupted:
            self._inquire_if_due()

    def close(self) -> None:
        self._time_stall()
        if self._examination is not None:
            self._examination.kill()
        if self._inquiry is not None:
            self._inquiry.kill()
            self._end_inquiry(self._inquiry)
        self._end_pause(math.inf)
        if self._recording is not None and not self._recording.is_done(_RECORDING_S):
            self._recording.kill()

    def _time_stall(self) -> None:
        now, stepped_at = self._clock.monotonic(), self._agents.stepped_at
        # With `after=exit`, a rank that has finished waits for us.
        self._idle_s = (
            0.0 if self._agents.finished else self._idle_s + min(now - self._looked_at, _LONGEST_LOOK_S)
        )
        self._looked_at = now
        if stepped_at is None or stepped_at == self._stepped_at:
            return
        self._stepped_at, self._longest_idle_s = stepped_at, max(self._longest_idle_s, self._idle_s)
        self._idle_s = min(self._idle_s, now - stepped_at)
        # An agent may tell of steps late, and those from before the request do not end the stall.
        if stepped_at > self._heard_at and self.resumed < self.heard:
            self._resuming = self._resuming or (self.heard, now)
        if self._idle_s < self._evidence_after_s / 2:
            self._inquire_at_s = 0.0

    def _hear(self, request: StackRequest) -> None:
        self.heard, self._heard_at = request.number, self._clock.monotonic()
        if request.purpose == "cancel":
            self.cancel_cause = CANCELLED
            return
        stands_s = max(_STANDS_S, _USUAL_STEPS * self._usual_s)
        if request.purpose == "hang":
            stands_s = self._evidence_after_s / 2
            if request.asker != self._task.rank:
                # After the asker's next look would have come.
                self._inquire_at_s = self._next_look_s() + self._first_inquiry_s
        agents = self._agents
        step = agents.first_step + agents.steps_seen if agents.steps_seen else None
        order = ExaminationOrder(
            request.number, self._task.rank, int(self._idle_s * 1000), step, self._idle_s >= stands_s
        )
        order.logged_ranks = {str(pid): rank for pid, rank in agents.ranks.items()}
        self._examination = self._tools.examine(order)

    def _next_look_s(self) -> float:
        idle_s, limit_s = self._idle_s, self._limit_s
        return limit_s if idle_s < limit_s else min(_AGAIN * idle_s, idle_s + _MOST_LIMITS_APART * limit_s)

    def _inquire_if_due(self) -> None:
        if self._idle_s < max(self._first_inquiry_s, self._inquire_at_s):
            return
        self._inquire_at_s = self._next_look_s()
        if self._verdict is None:
            self._longest_idle_s = 0.0
        cancels = self._task.profile.on_hang == "cancel"
        order = InquiryOrder(int(self._idle_s), int(self._limit_s), self.heard, self._verdict, cancels)
        self._inquiry = self._tools.inquire(order)

    def _end_inquiry(self, inquiry: Work[int | None]) -> None:
        self._verdict, self._inquiry = inquiry.result or self._verdict, None

    def _end_pause(self, stepped_before: float) -> None:
        if (
            self._resuming is not None
            and self._resuming[1] < stepped_before
            and not self._capture.interrupted
        ):
            self.resumed, self._resuming = self._resuming[0], None
        if self._inquiry is None and self._verdict is not None and self._verdict <= self.resumed:
            order = InquiryOrder(round(self._longest_idle_s), 0, self.heard, self._verdict, is_over=True)
            self._recording, self._verdict = self._tools.inquire(order), None
