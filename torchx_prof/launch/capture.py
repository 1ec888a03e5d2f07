"""From the login node: asks a running job for a window, and follows it until it is saved."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchx_prof.analysis.units import number_list, plural
from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.host.clock import SYSTEM_CLOCK, Clock
from torchx_prof.launch.progress import progress_of
from torchx_prof.notation import parse_windows
from torchx_prof.options.profile import Profile
from torchx_prof.rundir import pulse, window_request
from torchx_prof.rundir.folder import RunDir
from torchx_prof.rundir.pulse import NodePulse, RankPulse
from torchx_prof.rundir.window_request import Pace, WindowRequest

if TYPE_CHECKING:
    from torchx_prof.launch.job import Job

MOST_STEPS = 10_000
Tell = Callable[[str], None]
_LOOK_S = 0.25
_ASK_SCHEDULER_S = 5.0
# A file system may hide a new file from this host for a minute.
_HIDDEN_S = 75.0
_SILENT_S = 20.0
# A job counts as stopped after this long without a step, and at least ten usual steps.
_STOPPED_S, _STOPPED_STEPS = 30.0, 10
_DONE = ("saved", "lost", "refused")


@dataclass(frozen=True)
class CaptureRequest:
    attempt: int
    window: int
    steps: range
    # Where some node's nsys writes it only as the job ends.
    held_until_end: bool
    notes: list[str]


class CaptureClient:
    def __init__(self, job: Job, tell: Tell | None = None, clock: Clock = SYSTEM_CLOCK) -> None:
        self._job, self._clock = job, clock
        self.tell = tell or (lambda text: None)
        self._run = RunDir(job.run_dir)
        self._attempt = self._run.attempt()
        self._profile = self._checked_profile()
        self._asked_scheduler_at = clock.monotonic()

    def request(self, count: int) -> CaptureRequest:
        if type(count) is not int or not 1 <= count <= MOST_STEPS:
            raise BadInput(f"count={count!r}: give the number of steps to record, from 1 to {MOST_STEPS}.")
        self._check_running()
        nodes = self._await_steps()
        ranks = [rank for node in nodes for rank in node.ranks if rank.profiled and not rank.ended]
        able = [rank for rank in ranks if rank.refusal is None and rank.step is not None]
        if not able:
            why = next((rank.refusal for rank in ranks if rank.refusal), "no rank is being profiled")
            raise RunFailed(f"job {self._job.id} cannot record a window: {why}. See `torchx-prof status`.")
        self._check_stepping(nodes, "so a window would never open")
        pace, planned = self._pace(), parse_windows(self._profile.steps)
        steps, delayed_by = window_request.choose_steps(pace, count, planned, self._profile.after == "exit")
        try:
            posted = window_request.post(self._attempt.watch, steps, "requested", len(planned), pace.step)
        except OSError as error:
            raise RunFailed(
                f"{self._attempt.watch} cannot be written: {error.strerror}. Ask as the job's owner."
            ) from None
        notes = _notes(posted, ranks, delayed_by)
        held = any(rank.holds_reports for rank in able)
        return CaptureRequest(self._attempt.number, posted.window, steps, held, notes)

    def wait(self, request: CaptureRequest) -> None:
        """Until every rank has saved the window or lost it, and this host can see so."""
        later = f"If it is recorded after all, `report --window {request.window}` reads it"
        while self._is_running(f"before window {request.window} was saved"):
            started = self._clock.monotonic()
            nodes = pulse.read_pulses(self._attempt.watch)
            ranks = [r for node in nodes for r in node.ranks if r.profiled and not r.ended]
            states = collections.Counter(_state_of(rank, request.window) for rank in ranks)
            if nodes and all(state in _DONE for state in states):
                break
            if not any(state in ("closing", "saving") for state in states):
                self._check_stepping(nodes, f"so window {request.window} is not over. {later}", patience=2)
            progress = progress_of(nodes, self._clock.time_ns())
            where = ", ".join(f"{state} on {plural(n, 'rank')}" for state, n in states.items())
            self.tell(
                f"window {request.window}: {where}" + (f"; at step {progress.step:,}" if progress else "")
            )
            self._pause(started)
        self._await_statuses(request.window)

    def _checked_profile(self) -> Profile:
        options = self._run.manifest.get("options")
        if not isinstance(options, dict) or "watch" not in options:
            raise RunFailed(
                f"job {self._job.id} was launched by a release that takes no captures while it runs. "
                "Launch it again with this release."
            )
        profile = Profile.from_json(options)
        if not profile.takes_requests:
            unwatched = "no `ranks`" if profile.watch else "watch=false"
            given = f"steps={profile.steps}" if profile.watches else unwatched
            raise RunFailed(
                f"job {self._job.id} was launched with {given}, so no window can be added. "
                "Launch it with `watch` on, and steps like 10:15 or none."
            )
        return profile

    def _check_running(self) -> None:
        status = self._job.status()
        self._attempt = self._run.attempt(status.attempt)
        if status.ended:
            raise RunFailed(
                f"job {self._job.id} has ended ({status}). `torchx-prof report` reads what it saved."
            )
        if status.state == "PENDING":
            again = "was requeued and waits" if self._run.attempts() else "is pending: it still waits"
            raise RunFailed(f"job {self._job.id} {again} in the queue. Ask again once it trains.")
        if status.cause or all(rank.state in ("saving", "ended") for rank in status.ranks):
            raise self._ending(status.cause)

    def _ending(self, cause: str | None = None) -> RunFailed:
        why = f" ({cause})" if cause else ""
        return RunFailed(f"job {self._job.id} is ending{why}. `torchx-prof report` reads what it saved.")

    def _is_running(self, when: str) -> bool:
        """Raises for a job that has been requeued."""
        if self._clock.monotonic() - self._asked_scheduler_at < _ASK_SCHEDULER_S:
            return True
        self._asked_scheduler_at = self._clock.monotonic()
        state = self._job.active_state()
        if state == "PENDING" or self._run.attempt().number > self._attempt.number:
            raise RunFailed(f"job {self._job.id} was requeued {when}. Ask again once it trains.")
        return state is not None

    def _await_steps(self) -> list[NodePulse]:
        """The pulses, once they show how fast the job goes. A profiled rank's node may write last."""
        deadline = self._clock.monotonic() + _HIDDEN_S
        while self._clock.monotonic() < deadline:
            started = self._clock.monotonic()
            nodes = pulse.read_pulses(self._attempt.watch)
            running = [rank for node in nodes for rank in node.ranks if not rank.ended]
            stepping = [rank for rank in running if rank.step_us]
            if any(rank.profiled for rank in stepping) or len(stepping) == self._run.manifest["world_size"]:
                return nodes
            if (nodes and not running) or not self._is_running("meanwhile"):
                raise self._ending()
            self.tell("waiting for the job's first steps")
            self._pause(started)
        if stepping:
            return nodes
        raise RunFailed(
            f"job {self._job.id} runs, and has not made two steps yet. Ask again once `torchx-prof status` "
            "shows its step rate."
        )

    def _pace(self) -> Pace:
        """From a pulse that is seen to arrive, so that it does not matter what this host's clock says."""
        self.tell("asking where the job is")
        nodes = {
            path: node
            for path in pulse.files_in(self._attempt.watch, pulse.SUFFIX)
            if (node := pulse.read_pulse(path)) and _stepping(node)
        }
        deadline = self._clock.monotonic() + _SILENT_S
        while nodes and self._clock.monotonic() < deadline:
            self._clock.sleep(_LOOK_S)
            for path in list(nodes)[:4]:
                if (node := pulse.read_pulse(path)) and node.time_ns != nodes[path].time_ns:
                    return self._pace_of(
                        node, [other for other in nodes.values() if other is not nodes[path]]
                    )
        raise RunFailed(
            f"job {self._job.id} has not written to its run folder for {_SILENT_S:.0f} s. It may be "
            "suspended or ending, or its file system may hang. See `torchx-prof status`."
        )

    def _pace_of(self, node: NodePulse, others: list[NodePulse]) -> Pace:
        if not (ranks := _stepping(node)):
            raise self._ending()
        rank = max(ranks, key=lambda rank: rank.step or 0)
        # An agent tells its steps once a second, so a longer silence is a step that lasts.
        age_s = min((node.time_ns - rank.last_step_ns) / 1e9, 2.0) + _LOOK_S
        pace = Pace(rank.step or 0, age_s, min(rank.short_step_us for rank in ranks) / 1e6)
        # Ranks that do not wait for each other drift apart.
        for other in (other for each in others for other in _stepping(each)):
            since_s = min(max((rank.last_step_ns - other.last_step_ns) / 1e9, 0), 2 * pulse.INTERVAL_S)
            pace = pace._replace(step=max(pace.step, (other.step or 0) + int(since_s * 1e6 / other.step_us)))
        return pace

    def _check_stepping(self, nodes: list[NodePulse], consequence: str, patience: int = 1) -> None:
        if (progress := progress_of(nodes, self._clock.time_ns())) is None:
            return
        limit_s = max(patience * _STOPPED_S, _STOPPED_STEPS / (progress.steps_per_s or 1))
        if progress.since_last_step_s > limit_s:
            raise RunFailed(
                f"job {self._job.id} has ended no step for {progress.since_last_step_s:,.0f} s, at step "
                f"{progress.step}. It is hung or in a long pause, {consequence}. See `torchx-prof stacks`."
            )

    def _await_statuses(self, window: int) -> None:
        """Status files are replaced, so this host may be shown their old content for a while."""
        nodes = pulse.read_pulses(self._attempt.watch)
        ranks = [rank for node in nodes for rank in node.ranks if rank.profiled]
        if all(rank.ended and _state_of(rank, window) != "saved" for rank in ranks):
            raise RunFailed(f"job {self._job.id} ended before it recorded window {window}.")
        without = {r.rank for node in nodes for r in node.ranks if _state_of(r, window) != "saved"}
        waiting = sorted(set(range(self._run.manifest["world_size"])) - without)
        deadline = self._clock.monotonic() + _HIDDEN_S
        while waiting and self._clock.monotonic() < deadline:
            status = self._attempt.status(waiting[-1])
            # A rank with no pulse is not watched, or its node's files are hidden too.
            unwatched = status.status == "not_profiled" or (status.status == "missing" and status.settled)
            if unwatched or any(w.index == window and w.status != "pending" for w in status.windows):
                waiting.pop()
            else:
                self.tell(f"window {window} is saved; waiting for the file system to show it")
                self._clock.sleep(1)

    def _pause(self, started: float) -> None:
        """Longer where reading every node's pulse takes long."""
        self._clock.sleep(max(2 * _LOOK_S, 5 * (self._clock.monotonic() - started)))


def _stepping(node: NodePulse) -> list[RankPulse]:
    return [rank for rank in node.ranks if rank.step_us and not rank.ended]


def _state_of(rank: RankPulse, window: int) -> str:
    if rank.window is None or rank.window < window:
        return "not yet heard of"
    # A later request is taken only when this one's steps are over.
    return str(rank.window_state) if rank.window == window else "saved"


def _notes(posted: WindowRequest, ranks: list[RankPulse], delayed_by: int | None) -> list[str]:
    notes = (
        []
        if delayed_by is None
        else [f"it starts after the planned window {delayed_by}, which was in its way"]
    )
    refusing = collections.defaultdict(list)
    for rank in ranks:
        if rank.refusal:
            refusing[rank.refusal].append(rank.rank)
    notes += [f"{number_list('rank', numbers)} cannot record it: {why}" for why, numbers in refusing.items()]
    if holding := [rank.rank for rank in ranks if rank.holds_reports]:
        notes.append(
            f"the nsys of {number_list('rank', holding)} cannot write a report before the job ends, so "
            f"`report --window {posted.window}` can read it only then; a newer nsys or backend=torch "
            "writes at once"
        )
    return notes
