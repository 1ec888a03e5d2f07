"""One rank's nsys: started in front of the keeper, asked to save, and watched for whole reports."""

from __future__ import annotations

import collections
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from torchx_prof.errors import RunFailed
from torchx_prof.host import processes
from torchx_prof.host.children import ChildProcesses
from torchx_prof.json_lines import LineReader
from torchx_prof.nsys import INJECTION_VARIABLE
from torchx_prof.nsys.importer import has_content
from torchx_prof.nsys.program import gist
from torchx_prof.nsys.stop import start_nsys_stop
from torchx_prof.plan.nsys_flags import Flags, spell

_START_TIMEOUT_S = 180
_STARTS = 3
_DAEMON_LOST = r"Connection to Agent lost|Connection reset by peer"
_GENERATING = rb"Generating '.*/([^/]+\.qdstrm)'"
_FLUSH_S = 8
_PRELOAD = "_TORCHX_PROF_PRELOAD"
# nsys's library holds over 200 MB in each process that preloads it, and the keeper stays resident.
_WITHOUT_PRELOAD = f'export {_PRELOAD}="$LD_PRELOAD"; unset LD_PRELOAD; exec "$@"'
_SET_BY_SHELL = {"PWD", "OLDPWD", "SHLVL", "_", "IFS", "OPTIND", "PS1", "PS2", "PS4"}


class Keeper(Protocol):
    """The process that nsys launches. It starts the program later."""

    @property
    def keeper_command(self) -> list[str]: ...

    def await_keeper(self, parent: subprocess.Popen[bytes], timeout_s: float) -> dict[str, str] | None: ...


class NsysSession:
    def __init__(self, nsys: str, folder: Path, children: ChildProcesses, env: Mapping[str, str]) -> None:
        self.nsys = nsys
        self.folder = folder
        self.gave_up: str | None = None
        # Where the real program is. `nsys` may be a script that starts it.
        self.install_folder: str | None = None
        self._children = children
        # Ranks that share a TMPDIR can get empty reports.
        self._env = {**env, "TMPDIR": str(folder)}
        self._said: collections.deque[bytes] = collections.deque(maxlen=40)
        self._stopper: subprocess.Popen[bytes] | None = None
        self._taken: set[Path] = set()
        self._daemons: list[int] = []
        self._streams: list[Path] = []  # of each window that nsys has begun to import
        folder.mkdir()

    def launch(self, flags: Flags, keeper: Keeper) -> dict[str, str]:
        """Start nsys and the keeper, and return the variables by which nsys attaches to a process."""
        # Its daemon dies now and then as it starts, whatever the flags, and nsys has many words for that.
        deadline = time.monotonic() + _START_TIMEOUT_S
        for _ in range(_STARTS - 1):
            try:
                return self._launch_once(flags, keeper)
            except RunFailed:
                if self._children.stalls.stopped_nsys or time.monotonic() >= deadline:
                    raise
        return self._launch_once(flags, keeper)

    def _launch_once(self, flags: Flags, keeper: Keeper) -> dict[str, str]:
        self._name = f"torchx-prof-{os.urandom(6).hex()}"
        self._said.clear()
        own = {"output": str(self.folder / "report").replace("%", "%%"), "session-new": self._name}
        command = [self.nsys, "profile", *spell(flags | own), "/bin/sh", "-c", _WITHOUT_PRELOAD, "sh"]
        self._process = self._children.start(
            [*command, *keeper.keeper_command],
            env=self._env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert self._process.stdout is not None
        self._output = LineReader(self._process.stdout.fileno())
        found = keeper.await_keeper(self._process, _START_TIMEOUT_S)
        if found is None:
            self.kill()
            self.poll()
            # A stream that is left would look like a capture under way.
            for stream in self._streams_in_use():
                stream.unlink(missing_ok=True)
            code = self._process.wait()
            said = self._children.stalls.stopped_nsys or self.said
            raise RunFailed(said or f"it did not start the program (exit code {code})")
        ours = processes.nsys_processes()
        self._children.stalls.watch(ours)
        self._daemons = [pid for pid in ours if b"--start-agent" in processes.arguments_of(pid)]
        self.install_folder = os.path.dirname(found.get(INJECTION_VARIABLE, "")) or None
        if preload := found.pop(_PRELOAD, ""):
            found["LD_PRELOAD"] = preload
        return {k: v for k, v in found.items() if self._env.get(k) != v and k not in _SET_BY_SHELL}

    @property
    def waitable(self) -> list[int]:
        return self._output.waitable

    def poll(self) -> None:
        for line in filter(bytes.strip, self._output.lines()):
            self._said.append(line.rpartition(b"\r")[2])
            self._streams += (self.folder / os.fsdecode(name) for name in re.findall(_GENERATING, line))

    @property
    def said(self) -> str:
        return gist(b"\n".join(self._said).decode(errors="replace"))

    @property
    def running(self) -> bool:
        """Its daemon goes on writing when only the command was killed, or when the agent stopped it."""
        code = self._process.poll()
        return code is None or bool((code < 0 or self._streams_in_use()) and processes.nsys_processes())

    @property
    def can_record(self) -> bool:
        return any(map(processes.identity, self._daemons)) if self._daemons else self.running

    @property
    def death(self) -> str | None:
        if self.gave_up:
            return self.gave_up
        code = self._process.poll()
        if code is not None and code < 0:
            return f"nsys was killed by signal {-code}"
        return "nsys's daemon was killed or crashed" if re.search(_DAEMON_LOST, self.said) else None

    def stop(self) -> None:
        """Save the open window, without the program's help."""
        self._stopper = self._children.add(start_nsys_stop(self.nsys, self._name, self._env))
        self._stopped_at = time.monotonic()

    @property
    def importing(self) -> bool:
        """Whether nsys is making a report. Ending the session would cut that short for an early window."""
        return any(processes.name_of(pid).startswith("Qdstrm") for pid in processes.nsys_processes())

    @property
    def stopping(self) -> bool:
        return self._stopper is not None and self._stopper.poll() is None

    @property
    def needs_program(self) -> bool:
        """Whether the program must live on for what `stop` saves.

        nsys waits 30 s for a child that has died and that the blocked program cannot reap. The program's
        own events have long been sent by then, and its death hands the child to us.
        """
        return self.stopping and (
            time.monotonic() - self._stopped_at < _FLUSH_S or not processes.have_zombies()
        )

    def kill(self) -> None:
        """Spares a saver's export or import, which is nsys's program too, unless it has been stopped."""
        helpers = {
            child.pid for child in self._children.running if child not in (self._process, self._stopper)
        }
        for pid in processes.nsys_processes():
            if processes.session_of(pid) not in helpers or processes.is_stopped(pid):
                processes.send([pid], signal.SIGKILL)
        self._process.kill()

    def result(self, position: int) -> Path | None:
        """What nsys made of the `position`th window that opened, once it is done with it.

        That is a report, or the raw stream where the import went wrong. nsys writes both in place.
        """
        if not self.is_writing(position):
            return None
        if position >= len(self._streams):
            # nsys has not said which stream is this window's.
            busy = self._streams_in_use() and (self.running or self.death)
            if busy and not self.is_writing(position + 1):
                return None
        elif self.running and self._streams[position].exists():
            return None
        elif self._streams[position].exists():
            # nsys has ended in the middle of this import.
            self._taken.add(self._streams[position])
            return self._streams[position]
        # A stream comes first in this list, since a report beside one may be half written.
        return next((path for path in self._outputs(position) if has_content(path)), None)

    def is_writing(self, position: int) -> bool:
        return any(path.exists() for path in self._outputs(position))

    def take_raw_stream(self) -> Path | None:
        """Once nsys has ended: the oldest capture that it did not finish, and that is not yet taken."""
        left = self._streams_in_use() - self._taken
        if not left:
            return None
        oldest = min(left, key=lambda path: path.stat().st_mtime_ns)
        self._taken.add(oldest)
        return oldest

    def _streams_in_use(self) -> set[Path]:
        """nsys removes a window's stream when it has finished with that window."""
        return {path for path in self.folder.glob("*.qdstrm") if not path.name.startswith("report.")}

    def _outputs(self, position: int) -> list[Path]:
        stems = [f"report.{position + 1}", *([] if position else ["report"])]
        return [self.folder / f"{stem}.{suffix}" for suffix in ("qdstrm", "nsys-rep") for stem in stems]
