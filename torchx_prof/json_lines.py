"""JSON lines between a rank's processes. Reading them never waits."""

from __future__ import annotations

import json
import os
import sys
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
        return [message for line in self.lines() if (message := decode(line)) is not None]

    @property
    def waitable(self) -> list[int]:
        return [] if self.ended else [self.fd]


def encode(**message: object) -> bytes:
    """A dataclass within it becomes an object."""
    return json.dumps(message, default=vars).encode() + b"\n"


def decode(line: bytes) -> dict[str, Any] | None:
    """None for a line that is not a JSON object."""
    try:
        return json.loads(line) if line.startswith(b"{") else None
    except ValueError:
        return None


def tell_supervisor(**message: object) -> None:
    """For a worker, whose output the supervisor reads."""
    sys.stdout.buffer.write(encode(**message))
    sys.stdout.buffer.flush()
