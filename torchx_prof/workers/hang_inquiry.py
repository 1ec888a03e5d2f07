"""Run by a rank whose steps have stopped: asks all ranks, and saves and tells the verdict if the job hangs.

It needs only the standard library.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import shlex
import signal
import time

from torchx_prof import slurm
from torchx_prof.analysis.hang import liveness
from torchx_prof.analysis.hang.diagnose import diagnose
from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.json_lines import tell_supervisor
from torchx_prof.node.hang.orders import CANCELLED, InquiryOrder
from torchx_prof.rundir import hangs, outcome, pulse, stack_answers, stack_request
from torchx_prof.rundir.evidence import RankEvidence
from torchx_prof.rundir.folder import Attempt
from torchx_prof.rundir.hangs import HangRecord
from torchx_prof.rundir.held import HeldAttempt
from torchx_prof.rundir.job_record import read_job

# Ranks end a step at different moments, and start their programs so.
_SKEW = 0.8


def main(run_dir: str, key: str, attempt: str, rank: str, order: str) -> int:
    # A large job's evidence is millions of objects, and collections would double the time.
    gc.disable()
    try:
        Inquiry(HeldAttempt(run_dir, key, int(attempt)), int(rank), InquiryOrder(**json.loads(order))).run()
    except (OSError, BadInput) as error:
        tell_supervisor(
            say=f"rank {rank}: its steps have stopped, and the hang watch cannot say why: {error}"
        )
    return 0


class Inquiry:
    def __init__(self, held: HeldAttempt, rank: int, order: InquiryOrder) -> None:
        self._held, self._rank, self._order = held, rank, order
        self._request = 0

    @property
    def _attempt(self) -> Attempt:
        return self._held.find()

    def run(self) -> None:
        order = self._order
        if order.is_over:
            self._record_pause(f"steps go on after {order.idle_s:,} s")
            return
        if not self._all_have_stalled() or self._is_anothers():
            return
        evidence = self._ask()
        # Start-up has no usual pace, so there only ranks that do not move at all are stuck.
        again = self._ask() if liveness.is_starting(evidence) else None
        earlier = hangs.lasting(self._attempt) if order.earlier else None
        if liveness.is_at_work(evidence, again, min(order.idle_s, order.limit_s)):
            if earlier:
                self._record_pause("the job is at work again")
            return
        evidence = again or evidence
        idle_s = liveness.idle_s(evidence)
        failure = outcome.first_failure(self._attempt)
        # Just after a failure the job is most likely being ended. A hand-written srun may leave it hanging.
        ending = failure is not None and time.time_ns() - failure.time_ns < order.idle_s / 2 * 1e9
        if idle_s < order.idle_s / 2 or ending or not self._all_have_stalled():
            return
        # Once ranks have timed out, they no longer show what led to it.
        spoilt = failure is not None or any(rank.raised for rank in evidence)
        hang = earlier.hang if earlier and spoilt else diagnose(evidence)
        announced = order.idle_s >= order.limit_s and idle_s >= _SKEW * order.limit_s
        record = HangRecord(self._request, time.time_ns(), idle_s, hang, announced)
        if earlier and (earlier.announced, earlier.hang.cause) == (announced, record.hang.cause):
            return
        # First, so that a record is never left that the supervisor does not know of.
        tell_supervisor(saves=record.request)
        hangs.save(self._attempt, record, evidence)
        if earlier:
            hangs.remove(self._attempt, earlier.request)
        if announced:
            self._announce(record)

    def _record_pause(self, why: str) -> None:
        if self._order.earlier and hangs.mark_as_pause(
            self._attempt, self._order.earlier, self._order.idle_s
        ):
            tell_supervisor(say=f"{why}, so that was a pause, and no hang")

    def _all_have_stalled(self) -> bool:
        """A rank that makes no steps, such as an evaluator, is no hang while others train."""
        since_ns = time.time_ns() - self._order.idle_s / 2 * 1e9
        nodes = pulse.read_pulses(self._attempt.watch)
        return all(rank.ended or rank.last_step_ns < since_ns for node in nodes for rank in node.ranks)

    def _is_anothers(self) -> bool:
        latest = stack_request.latest(self._attempt.watch)
        if latest and latest.number > self._order.heard and latest.purpose != "stacks":
            return True
        lasting = hangs.lasting(self._attempt)
        return lasting is not None and lasting.request != self._order.earlier

    def _ask(self) -> list[RankEvidence]:
        self._request = stack_request.post(self._attempt.watch, "hang", self._rank)
        return stack_answers.gather(self._attempt, self._request)

    def _announce(self, record: HangRecord) -> None:
        folder = shlex.quote(os.path.realpath(self._attempt.run.path))
        then = "on_hang=cancel ends the job" if self._order.cancels else "The job is left running"
        tell_supervisor(say=record.hang.text)
        tell_supervisor(
            say=f"No step for {record.idle_s} s. {then}. For the stacks, run: torchx-prof report {folder}"
        )
        if self._order.cancels:
            self._cancel()

    def _cancel(self) -> None:
        attempt = self._attempt
        outcome.record_failure(
            attempt, outcome.Failure(self._rank, 128 + signal.SIGTERM, time.time_ns(), CANCELLED, True)
        )
        with contextlib.suppress(BadInput, RunFailed):
            if (job := read_job(attempt.run)).scheduler == "slurm":
                slurm.cancel(job.id)
                return
        # With no Slurm, or in a container without `scancel`.
        stack_request.post(attempt.watch, "cancel", self._rank)
