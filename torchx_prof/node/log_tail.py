"""The end of a log, for a failure that only the log explains."""

from __future__ import annotations

import os

_SHOWN_LINES = 6
_LINE_WIDTH = 200


def stderr_tail(size: int) -> tuple[str, str] | None:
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
    if (found := stderr_tail(8192)) is None:
        return "see its standard error"
    path, text = found
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("torchx-prof:")]
    return "\n  | ".join([f"see its log, {path}", *(line[:_LINE_WIDTH] for line in lines[-_SHOWN_LINES:])])
