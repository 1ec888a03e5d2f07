"""JSON lines between a rank's processes. Reading them never waits."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any


class LineReader:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.ended = False
        self._rest = b""
        os.set_blocking(fd, False)

    def lines(self) -> list[bytes]:
        while not self.ended:
            try:
                chunk = os.read(self.fd, 65536)
            except BlockingIOError:
                break
            except ConnectionError:
                chunk = b""
            self.ended = not chunk
            self._rest += chunk or b"\n"
        *lines, self._rest = self._rest.split(b"\n")
        return lines

    def messages(self) -> list[dict[str, Any]]:
        """The lines that are JSON objects. Libraries in a helper process may print others."""
        found = []
        for line in self.lines():
            if line.startswith(b"{"):
                with contextlib.suppress(ValueError):
                    found.append(json.loads(line))
        return found

    @property
    def waitable(self) -> list[int]:
        return [] if self.ended else [self.fd]


def encode(**message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"


def tell_supervisor(**message: object) -> None:
    """For a helper process, whose output the supervisor reads."""
    print(json.dumps(message), flush=True)
