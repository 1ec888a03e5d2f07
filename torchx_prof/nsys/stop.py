"""`nsys stop`, which saves a session's open capture. Both the supervisor and the agent may need it."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping

from torchx_prof.host.children import start_shielded


def start_nsys_stop(nsys: str, session: str, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """A signal would make it delete the capture, and srun sends TERM more than once."""
    quiet = subprocess.DEVNULL
    return start_shielded([nsys, "stop", f"--session={session}"], env=env, stdout=quiet, stderr=quiet)
