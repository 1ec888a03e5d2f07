"""Talks to the worker that reads NVML. A sick GPU can hang NVML's calls, so the supervisor makes none."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import time
from pathlib import Path
from typing import Any

from torchx_prof.host.children import ChildProcesses
from torchx_prof.host.runtime import python_command
from torchx_prof.json_lines import LineReader, encode
from torchx_prof.node import signals

_ANSWER_TIMEOUT_S = 30
_SAVE_TIMEOUT_S = 5


class Nvml:
    def __init__(self, children: ChildProcesses, count: int, visible: str | None) -> None:
        command = python_command("workers.nvml_sampler", str(count), *([] if visible is None else [visible]))
        self._process = children.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        assert self._process.stdout is not None
        self._answers = LineReader(self._process.stdout.fileno())
        answer = self._answer(_ANSWER_TIMEOUT_S) or {"error": "NVML did not answer"}
        self.addresses: list[str] | None = answer.get("addresses")
        self.has_gpm: bool = answer.get("gpm", False)
        self.sick: list[int] = answer.get("sick", [])
        self.problem: str | None = None if self.addresses else answer.get("error", "the job sees no GPU")

    def start(self, with_gpm: bool) -> None:
        self._order(gpm=with_gpm)

    def save(self, path: Path) -> None:
        self._order(save=str(path))
        if (answer := self._answer(_SAVE_TIMEOUT_S)) is not None:
            self.sick = sorted({*self.sick, *answer["sick"]})
            return
        ended = self._answers.ended
        self.close()
        self.problem = (
            f"the NVML helper {signals.ending(self._process.wait()) if ended else 'stopped answering'}"
        )

    def close(self) -> None:
        self._process.kill()

    def _order(self, **order: object) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            os.write(self._process.stdin.fileno(), encode(**order))

    def _answer(self, timeout_s: float) -> dict[str, Any] | None:
        deadline = time.monotonic() + timeout_s
        while not self._answers.ended and (left := deadline - time.monotonic()) > 0:
            select.select([self._answers.fd], [], [], left)
            for answer in self._answers.messages():
                return answer
        return None
