"""From the login node: every rank's stack now, with equal stacks grouped."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from torchx_prof.analysis.hang import liveness
from torchx_prof.analysis.hang.diagnose import diagnose, first_step_running, stack_groups
from torchx_prof.analysis.hang.stack_text import stack_lines
from torchx_prof.analysis.units import plural
from torchx_prof.errors import RunFailed
from torchx_prof.options.profile import Profile
from torchx_prof.rundir import pulse, stack_answers, stack_request
from torchx_prof.rundir.folder import Attempt, RunDir
from torchx_prof.rundir.hangs import StackGroup
from torchx_prof.terminal import printable

if TYPE_CHECKING:
    from torchx_prof.launch.job import Job


@dataclass(frozen=True)
class Stacks:
    step: int | None  # on the rank that is furthest behind
    ranks: list[int]  # where the steps have stopped, those that hold up the others
    text: str
    groups: list[StackGroup]

    def to_json(self) -> dict[str, Any]:
        return {"format": 1, **asdict(self)}

    def as_text(self, full: bool = False) -> str:
        lines = [self.text, "", *stack_lines(self.groups, full)]
        return "\n".join(printable(line).replace("\n", "\\n") for line in lines)

    def __str__(self) -> str:
        return self.as_text()


def take_stacks(job: Job) -> Stacks:
    attempt = _running_attempt(job)
    try:
        request = stack_request.post(attempt.watch, "stacks")
    except OSError as error:
        raise RunFailed(
            f"{attempt.watch} cannot be written: {error.strerror}. Ask as the job's owner."
        ) from None
    evidence = stack_answers.gather(attempt, request)
    if not any(rank.time_ns for rank in evidence):
        raise RunFailed(
            f"no rank of job {job.id} has answered. It may be suspended or ending, or its file system may "
            "hang. See `torchx-prof status`."
        )
    step, idle_s = first_step_running(evidence), liveness.idle_s(evidence)
    hang = job.status().hang
    if hang is None and not liveness.stands(evidence):
        where = "has not ended a step yet" if step is None else f"is in step {step}"
        groups = stack_groups(evidence)
        counts = f"{plural(len(evidence), 'rank')} with {plural(len(groups), 'stack')}"
        return Stacks(step, [], f"The job {where}: {counts}.", groups)
    now = diagnose(evidence)
    text = now.text if hang else f"No step has ended for {idle_s:,} s: {now.cause}."
    return Stacks(now.step, now.ranks, text, now.groups)


def _running_attempt(job: Job) -> Attempt:
    run = RunDir(job.run_dir)
    options = run.manifest.get("options")
    if not isinstance(options, dict) or "hang_timeout" not in options:
        raise RunFailed(
            f"job {job.id} was launched by a release that shows no stacks. Launch it with this one."
        )
    if not Profile.from_json(options).watches:
        raise RunFailed(
            f"job {job.id} is not watched. Launch it with `watch` on and at least one of `ranks`."
        )
    if (state := job.active_state()) is None:
        raise RunFailed(
            f"job {job.id} has ended. `torchx-prof report` shows the stacks of a hang or a failure."
        )
    if state == "PENDING" or not pulse.files_in(run.attempt().watch, pulse.SUFFIX):
        raise RunFailed(f"job {job.id} has not started its programs yet. Ask again once it runs.")
    return run.attempt()
