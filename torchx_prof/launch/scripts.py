"""Looks at the scripts that a job names, before it is queued."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator

from torchx.specs import Role

from torchx_prof.plan import commands
from torchx_prof.terminal import say

_READ_BYTES = 2**16


def launcher_scripts(words: Iterable[str]) -> Iterator[str]:
    """The shell scripts that seem to start ranks of their own.

    The nodes find that out for certain, but by then the job's shape is fixed.
    """
    for script in (word for word in dict.fromkeys(words) if word.endswith(".sh") and os.path.isfile(word)):
        with contextlib.suppress(OSError), open(script, errors="replace") as file:
            lines = [line for line in file.readlines(_READ_BYTES) if not line.lstrip().startswith("#")]
            if commands.runs_launcher(["sh", "-c", "".join(lines)]):
                yield script


def warn_of_missing_scripts(roles: list[Role], working_dir: str) -> None:
    """Only a warning, since a container or a node's own disk may have them."""
    named = dict.fromkeys(commands.python_script([role.entrypoint, *role.args]) for role in roles)
    for script in filter(None, named):
        if not os.path.exists(script) and not os.path.exists(os.path.join(working_dir, script)):
            say(f"warning: there is no {script!r} here; unless the nodes have it, cancel and fix the path")


def warn_of_repeated_launchers(roles: list[Role], nodes: int) -> None:
    for script in launcher_scripts(word for role in roles for word in (role.entrypoint, *role.args)):
        say(
            f"warning: {script!r} seems to start ranks of its own, and runs once for every rank of a node; "
            f"if so, cancel and give the shape {nodes}x1"
        )
