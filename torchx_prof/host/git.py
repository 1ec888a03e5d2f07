"""Asks git for a folder's commit, within a deadline and without taking its locks."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time

from torchx_prof.rundir.facts import GitState


def git_state(folder: str, limit_s: float) -> GitState | None:
    """None without git, outside a repository, and before the first commit."""
    deadline = time.monotonic() + limit_s
    commit = _ask(folder, deadline, "rev-parse", "--verify", "--quiet", "HEAD")
    if not commit:
        return None
    # Untracked files do not count: a job's own logs and run folders would make every tree dirty.
    changes = _ask(folder, deadline, "status", "--porcelain", "--untracked-files=no")
    return GitState(commit, None if changes is None else bool(changes))


def _ask(folder: str, deadline: float, *words: str) -> str | None:
    # The file-system monitor is a daemon, which would outlive the question.
    command = ["git", "-C", folder, "-c", "core.fsmonitor=false", *words]
    env = {**os.environ, "GIT_OPTIONAL_LOCKS": "0"}
    quiet = subprocess.DEVNULL
    try:
        git = subprocess.Popen(command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, env=env)
    except OSError:
        return None
    try:
        output = git.communicate(timeout=max(deadline - time.monotonic(), 0))[0]
    except subprocess.TimeoutExpired:
        git.kill()
        # On a hung file system it may outlive KILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            git.communicate(timeout=0.05)
        return None
    return None if git.returncode else output.decode(errors="replace").strip()
