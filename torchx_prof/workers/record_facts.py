"""Adds to `run.json` what only the running job can tell: its versions, and its commit as it starts."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from dataclasses import asdict

from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.host.git import git_state
from torchx_prof.node.facts import FactsOrder
from torchx_prof.nsys.program import ask, find_nsys
from torchx_prof.rundir.facts import add_facts
from torchx_prof.rundir.held import HeldAttempt

_LIMIT_S = 10


def main(order_text: str) -> int:
    order = FactsOrder(**json.loads(order_text))
    held = HeldAttempt(order.run_dir, order.run_key, order.attempt)
    # The supervisor already warns of a run folder that cannot be written.
    with contextlib.suppress(OSError, BadInput):
        versions = order.versions | (_nsys_version(order.nsys, order.path) if order.nsys else {})
        # Written first, since git may take longer than the job.
        add_facts(held.find(), command=order.command, versions=versions)
        if order.asks_git and (state := git_state(".", _LIMIT_S)):
            add_facts(held.find(), git=asdict(state))
    return 0


def _nsys_version(name: str, path: str | None) -> dict[str, str]:
    with contextlib.suppress(RunFailed):
        nsys = find_nsys(shutil.which(name, path=path) or name)
        if nsys and (found := re.search(r"version (\d\S*)", ask(nsys, "--version", timeout=_LIMIT_S))):
            return {"nsys": found[1]}
    return {}
