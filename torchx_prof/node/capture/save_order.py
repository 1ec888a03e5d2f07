"""What the supervisor asks of the process that saves a window."""

from __future__ import annotations

from typing import NamedTuple

from torchx_prof.rundir.status import FileKind


class SaveOrder(NamedTuple):
    run_dir: str
    run_key: str
    attempt: int
    rank: int
    host: str
    scratch: str
    window: int
    # Kind, path, and a tag that tells a launcher's processes apart.
    files: list[tuple[FileKind, str, str]]
    steps: list[int] | None  # None where no agent counted them
    cut: str | None
    fault: str | None  # what has befallen the profiler, should steps be lacking
    no_trace: str  # the reason, should `files` hold none
    nsys: str | None
    nsys_folder: str | None  # None where a raw stream is not worth another import
    expects_cuda: bool
    expects_counters: bool
    steps_are_marked: bool
