"""Lets torchx's local_cwd scheduler show what a rank printed last.

It copies each replica's two logs into a third every 0.1 s, and shows that one. Its readers can stop before
the last copy is made, so a line printed just before the job ends, such as the report, may never be shown.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping

# After Ctrl-C torchx copies no more, so this is how long its user waits for nothing.
_LONGEST_WAIT_S = 2.0


def wait_until_copied(logs: Mapping[str, str]) -> None:
    """Returns at once where the output does not go to that scheduler's files."""
    folder, name = os.path.split(logs.get("stderr", ""))
    if name != "stderr.log":
        return
    deadline = time.monotonic() + _LONGEST_WAIT_S
    with contextlib.suppress(OSError):
        printed = sum(map(os.path.getsize, logs.values()))
        while os.path.getsize(os.path.join(folder, "combined.log")) < printed and time.monotonic() < deadline:
            time.sleep(0.01)
