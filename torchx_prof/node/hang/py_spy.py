"""Native frames, and the stack of a process that cannot answer, where py-spy is installed and may attach."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from typing import Any

from torchx_prof.host.children import output_of

# For all of a task's processes together.
_LIMIT_S = 15.0
_MOST_NATIVE = 12


class PySpy:
    def __init__(self, path: str, wanted: bool) -> None:
        folders = os.pathsep.join([path, os.path.dirname(sys.executable)]).strip(os.pathsep)
        self._program = shutil.which("py-spy", path=folders) if wanted else None
        self._deadline = time.monotonic() + _LIMIT_S

    def main_thread(self, pid: int, may_pause: bool) -> tuple[list[Any], list[str]]:
        """Its Python frames, and the native calls below the last, which need a pause. Outermost first."""
        if self._program is None or (left_s := self._deadline - time.monotonic()) <= 0:
            return [], []
        command = [
            self._program,
            "dump",
            "--json",
            "--native" if may_pause else "--nonblocking",
            f"--pid={pid}",
        ]
        try:
            threads = json.loads(output_of(command, left_s))
            # Without a pause it may not know the kernel's ids. Python lists the main thread last.
            frames = next((t for t in threads if t["os_thread_id"] == pid), threads[-1])["frames"]
            python = [[f["filename"], f["line"], f["name"]] for f in reversed(frames) if not f["module"]]
            depth = next((n for n, frame in enumerate(frames) if not frame["module"]), len(frames))
            native = [f"{frame['name']} ({frame['short_filename']})" for frame in frames[:depth]]
        except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
            return [], []
        return python, [name[:200] for name in reversed(native[:_MOST_NATIVE])]
