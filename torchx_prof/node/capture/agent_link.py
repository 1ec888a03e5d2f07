"""The supervisor's end of the protocol: the variables that load the agent, events in, and orders out."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import threading
from pathlib import Path

from torchx_prof import protocol
from torchx_prof.agent.config import CONFIG_VARIABLE, AgentConfig
from torchx_prof.host.runtime import agent_home
from torchx_prof.json_lines import LineReader
from torchx_prof.node.task import Task


def agent_variables(task: Task, backend: str, scratch: Path) -> dict[str, str]:
    own_path = task.env.get("PYTHONPATH")
    given = task.env.get("RANK", ""), task.env.get("WORLD_SIZE", "")
    options = {name: value for name, value in task.profile.to_json().items() if name in AgentConfig._fields}
    config = AgentConfig(**options)._replace(
        scratch=str(scratch),
        rank=task.rank,
        world_size=task.world_size,
        backend=backend,
        watch=task.profile.watches,
        launcher=task.launcher,
        given_identity=(int(given[0]), int(given[1])) if all(map(str.isdecimal, given)) else None,
        log_averages=task.speaks_for_job,
        pythonpath=own_path,
    )
    path = os.pathsep.join(filter(None, [agent_home(scratch), own_path]))
    return {CONFIG_VARIABLE: json.dumps(config._asdict()), "PYTHONPATH": path}


class AgentLink:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        (scratch / protocol.ORDERS).mkdir()
        os.mkfifo(scratch / protocol.EVENTS)
        # Open for writing too, so that the FIFO does not end between one writer and the next.
        self._lines = LineReader(os.open(scratch / protocol.EVENTS, os.O_RDWR))
        self._decoder = protocol.EventDecoder()
        self._unsent: collections.deque[protocol.Order] = collections.deque()
        self._sent = 0
        self._lock = threading.Lock()

    @property
    def waitable(self) -> list[int]:
        return self._lines.waitable

    def receive(self) -> list[protocol.Event]:
        """Never waits."""
        with self._lock:
            self._write_unsent()
            return [event for line in self._lines.messages() if (event := self._decoder.decode(line))]

    def send(self, order: protocol.Order) -> None:
        """Never raises. An order that cannot be written is tried again at each call."""
        with self._lock:
            self._unsent.append(order)
            self._write_unsent()

    def close(self) -> None:
        os.close(self._lines.fd)

    def _write_unsent(self) -> None:
        with contextlib.suppress(OSError):
            while self._unsent:
                protocol.write_order(self.scratch, self._sent, self._unsent[0])
                self._unsent.popleft()
                self._sent += 1
