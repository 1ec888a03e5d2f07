"""Native frames, and the stack of a process that cannot answer, where py-spy is installed and may attach."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping

from torchx_prof.agent.watch.answers import ThreadFrames
from torchx_prof.host.children import output_of

_LIMIT_S = 10.0
_MOST_NATIVE = 12


def find(env: Mapping[str, str]) -> str | None:
    return shutil.which(
        "py-spy", path=os.pathsep.join([env.get("PATH", ""), os.path.dirname(sys.executable)])
    )


def main_thread(program: str, pid: int, stopped: bool) -> tuple[ThreadFrames | None, list[str]]:
    """Its Python frames, and the native calls below the last of them. Both have the outermost first."""
    # Native frames need a pause, which py-spy cannot give to a process that is stopped already.
    command = [program, "dump", "--json", "--nonblocking" if stopped else "--native", "--pid", str(pid)]
    try:
        threads = json.loads(output_of(command, _LIMIT_S))
        # Without a pause it may not know the kernel's ids. Python lists the main thread last.
        frames = next((t for t in threads if t["os_thread_id"] == pid), threads[-1])["frames"]
        python = [[f["filename"], f["line"], f["name"]] for f in reversed(frames) if not f["module"]]
        depth = next((n for n, frame in enumerate(frames) if not frame["module"]), len(frames))
        native = [f"{frame['name']} ({frame['short_filename']})" for frame in frames[:depth]]
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        return None, []
    return ThreadFrames("", python), [name[:200] for name in reversed(native[:_MOST_NATIVE])]
