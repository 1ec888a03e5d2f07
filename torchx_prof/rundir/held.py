"""The run folder as a running job knows it. Meanwhile its user may move it, or delete it and start anew."""

from __future__ import annotations

import contextlib
import errno
import os

from torchx_prof.rundir.atomic import read_json
from torchx_prof.rundir.folder import Attempt, RunDir


def run_key(run: RunDir) -> str:
    """Tells this run from any other that takes its path. Empty where there is no run."""
    manifest = read_json(run.manifest_path)
    return f"{manifest.get('id')} {manifest.get('created')}" if manifest else ""


class HeldAttempt:
    """Follows the folder through a descriptor, which is opened here unless `fd` is one."""

    def __init__(self, path: str | os.PathLike[str], key: str, number: int, fd: int | None = None) -> None:
        self.path = os.fspath(path)
        self.key = key
        self.number = number
        self._fd = fd
        with contextlib.suppress(OSError):
            self.find()

    @property
    def handle(self) -> str:
        """A path to the folder for this process and its children, wherever it is moved."""
        return self.path if self._fd is None else f"/proc/{os.getpid()}/fd/{self._fd}"

    def find(self) -> Attempt:
        """Call before each use. It never gives another run's folder or makes a new one: it raises OSError."""
        if self._fd is None and self._is_ours(self.path):
            self._fd = os.open(self.path, os.O_PATH)
        # By the descriptor first: a write by name would make the folder again if it had just been moved.
        return self._first_of(self.handle, self.path)

    def find_by_name(self) -> Attempt:
        """The same folder, under a path to show to its user."""
        real = os.path.realpath(self.find().run.path)
        return self._first_of(self.path if os.path.realpath(self.path) == real else real, self.handle)

    def _is_ours(self, path: str) -> bool:
        return bool(self.key) and run_key(RunDir(path)) == self.key

    def _first_of(self, *paths: str) -> Attempt:
        for path in filter(self._is_ours, paths):
            return RunDir(path).attempt(self.number)
        raise OSError(errno.ENOENT, "it was deleted or replaced, or this node cannot see it")
