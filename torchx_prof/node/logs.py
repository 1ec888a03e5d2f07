"""What the node needs from a job's logs: their last lines, and the failures that only they record."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Mapping

from torchx_prof.rundir.outcome import Failure

_SHOWN_LINES = 6
_LINE_WIDTH = 200
_FAILURE_LINE = "torchx-prof: attempt {}: rank {} ended with code {} at {}\n"
_FAILURE_TAIL_BYTES = 2**22
# After Ctrl-C torchx copies no more, so its user then waits this long for nothing.
_COPY_WAIT_S = 2.0


def _stderr_tail(size: int) -> tuple[str, str] | None:
    """The path of this process's standard error and its last bytes, if it is a file."""
    try:
        path = os.readlink("/proc/self/fd/2")
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as log:
            log.seek(max(os.path.getsize(path) - size, 0))
            return path, log.read(size).decode(errors="replace")
    except OSError:
        return None


def pointer_to_log() -> str:
    if (found := _stderr_tail(8192)) is None:
        return "see its standard error"
    path, text = found
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("torchx-prof:")]
    return "\n  | ".join([f"see its log, {path}", *(line[:_LINE_WIDTH] for line in lines[-_SHOWN_LINES:])])


def write_failure(batch_log: int, attempt: int, failure: Failure) -> None:
    """For a failure that the run folder could not take. The batch script reads it back from its log."""
    line = _FAILURE_LINE.format(attempt, failure.rank, failure.exit_code, failure.time_ns)
    os.write(batch_log, line.encode())


def first_exit_code(attempt: int) -> int | None:
    """srun returns the highest code of its tasks, which is often the 143 of a rank that it ended itself."""
    _, log = _stderr_tail(_FAILURE_TAIL_BYTES) or ("", "")
    found = re.findall(_FAILURE_LINE.format(attempt, r"\d+", r"(\d+)", r"(\d+)"), log)
    return int(min(found, key=lambda pair: int(pair[1]))[0]) if found else None


def wait_until_copied(logs: Mapping[str, str]) -> None:
    """Let torchx's local_cwd scheduler show what this rank printed last. Elsewhere it returns at once.

    That scheduler copies a replica's two logs into a third every 0.1 s, and shows the third. It can stop
    before the last copy, so a line printed just before the job ends, such as the report, may be lost.
    """
    folder, name = os.path.split(logs.get("stderr", ""))
    if name != "stderr.log":
        return
    deadline = time.monotonic() + _COPY_WAIT_S
    with contextlib.suppress(OSError):
        printed = sum(map(os.path.getsize, logs.values()))
        while os.path.getsize(os.path.join(folder, "combined.log")) < printed and time.monotonic() < deadline:
            time.sleep(0.01)
