"""Failures that the run folder could not take. They reach the batch script through its log.

srun returns the highest code of its tasks, which is often the 143 of a rank that it ended itself.
"""

from __future__ import annotations

import os
import re

from torchx_prof.node.log_tail import stderr_tail
from torchx_prof.rundir.outcome import Failure

_LINE = "torchx-prof: attempt {}: rank {} ended with code {} at {}\n"
_TAIL_BYTES = 2**22


def write_failure(batch_log: int, attempt: int, failure: Failure) -> None:
    os.write(batch_log, _LINE.format(attempt, failure.rank, failure.exit_code, failure.time_ns).encode())


def first_exit_code(attempt: int) -> int | None:
    _, log = stderr_tail(_TAIL_BYTES) or ("", "")
    found = re.findall(_LINE.format(attempt, r"\d+", r"(\d+)", r"(\d+)"), log)
    return int(min(found, key=lambda pair: int(pair[1]))[0]) if found else None
