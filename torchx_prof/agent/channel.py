"""The agent's side of the scratch folder: events out, and the supervisor's marker files in."""

from __future__ import annotations

import collections
import errno
import json
import os
import threading

from torchx_prof import protocol
from torchx_prof.terminal import say

# A pipe keeps writes of up to 4096 bytes whole, so lines from several processes never mix.
_LINE_LIMIT = 4096
_TEXT_FIELDS = ("text", "cut", "exception")
# Later events repeat what these say.
_EXPENDABLE = ("progress", "step")


class Channel:
    def __init__(self, scratch: str, rank: int) -> None:
        self._scratch = scratch
        self._rank = rank
        self._fifo = os.path.join(scratch, protocol.EVENTS)
        self._unsent: collections.deque[bytes] = collections.deque(maxlen=1000)
        self._said: set[str] = set()
        self._sending = threading.RLock()

    def send(self, event: str, **fields: object) -> None:
        """Never blocks or raises. What a full FIFO refuses goes out with the next event."""
        line = _encode({"event": event, "pid": os.getpid(), **fields})
        if not (self._unsent and event in _EXPENDABLE):
            self._unsent.append(line)
        self.flush()

    def flush(self) -> bool:
        """Send what is waiting, and say whether anyone still reads."""
        try:
            # Opened each time: programs close descriptors that they do not know, and reuse the numbers.
            fifo = os.open(self._fifo, os.O_WRONLY | os.O_NONBLOCK | os.O_APPEND)
            try:
                with self._sending:
                    while self._unsent:
                        os.write(fifo, self._unsent[0])
                        self._unsent.popleft()
            finally:
                os.close(fifo)
        except OSError as error:
            return error.errno not in (errno.ENXIO, errno.ENOENT, errno.EPIPE)
        return True

    def note(self, text: str) -> None:
        self._say_once("note", text, text)

    def fault(self, text: str) -> None:
        self._say_once("fault", text, f"profiling is off, and training goes on: {text}")

    def _say_once(self, event: str, text: str, message: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(f"rank {self._rank}: {message}")
            self.send(event, text=text)

    def stop_reason(self) -> str | None:
        try:
            with open(os.path.join(self._scratch, protocol.STOP), errors="replace") as file:
                return file.read(1000).strip() or "the job is ending"
        except OSError:
            return None if os.path.exists(self._fifo) else "the scratch folder was deleted"

    def abandoned(self) -> bool:
        return os.path.exists(os.path.join(self._scratch, protocol.ABANDON)) or not self.flush()

    def released(self) -> bool:
        return os.path.exists(os.path.join(self._scratch, protocol.RELEASE))


def _encode(message: dict[str, object]) -> bytes:
    while True:
        line = json.dumps(message).encode() + b"\n"
        long = [key for key in _TEXT_FIELDS if len(str(message.get(key))) > 100]
        if len(line) < _LINE_LIMIT or not long:
            return line
        for key in long:
            text = str(message[key])
            message[key] = text[: len(text) * 3 // 4] + "..."
