"""What the login node knows for `run.json`: the command and the commit. The job adds its versions."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

from torchx_prof.host.git import git_state
from torchx_prof.host.runtime import python_command
from torchx_prof.plan.commands import name_of
from torchx_prof.plan.job_plan import JobPlan
from torchx_prof.rundir.facts import command_text

# Short, because the user waits. The job asks again as it starts, with more patience.
_GIT_LIMIT_S = 1.0


def with_launch_facts(plan: JobPlan, job_dir: str | None) -> JobPlan:
    # torchx points the roles at the copy that it has made of the working directory.
    runs_copy = any(replica.image == job_dir for replica in plan.replicas.values())
    commands = plan.commands()
    command = _own_command() if any(map(_runs_callable, commands.values())) else command_text(commands)
    git = _git("." if runs_copy else job_dir or ".")
    return dataclasses.replace(plan, git=git, runs_copy=runs_copy, command=command)


def facts_of_caller() -> dict[str, Any]:
    """For a job that runs a callable of this program."""
    return {"name": name_of(sys.orig_argv or ["python"]), "command": _own_command(), "git": _git(".")}


def _own_command() -> str:
    """A callable's own command only names a pickle, so that of the program which submits it stands in."""
    return command_text({"": sys.orig_argv})


def _runs_callable(command: list[str]) -> bool:
    ours = python_command("launch.call")
    return command[1 : len(ours)] == ours[1:]


def _git(folder: str) -> dict[str, Any] | None:
    state = git_state(folder, _GIT_LIMIT_S)
    return dataclasses.asdict(state) if state else None
