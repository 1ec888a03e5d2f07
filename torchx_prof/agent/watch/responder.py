"""A thread that sleeps until it is asked where this process is. Every armed Python has one.

The examiner finds it by its name, and sends signals to it alone, so no call of the program is interrupted.
Answers go into a file in memory, which works on a full disk and leaves nothing behind.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import faulthandler
import functools
import os
from collections.abc import Callable
from typing import Any

from torchx_prof.agent.hooks.imports import after_import

# Then the file's descriptor, and NO_DUMP if the program has taken that signal.
THREAD_NAME, NO_DUMP = "tprof:", "-"
FILE_NAME = "torchx-prof-stacks"
AWAKE = b"awake\n"
# The thread waits for the first two. `faulthandler` takes the third, and needs no GIL.
ASK_STACKS, ASK_RECORD, ASK_DUMP = (getattr(_signal, "SIGRTMAX", 64) - below for below in (7, 6, 5))


class Responder:
    def __init__(self, answer: Callable[[int, int], bytes]) -> None:
        """`answer` gets ASK_STACKS or ASK_RECORD, and the main thread's id."""
        self._answer = answer
        self._pid = self._native_id = 0
        self._fd, self._inode = -1, 0
        self._main_thread = _thread.get_ident()
        self._may_dump = _signal.getsignal(ASK_DUMP) == _signal.SIG_DFL

    def install(self) -> None:
        self.start()
        self._yield_dump_signal()
        os.register_at_fork(after_in_child=self._forked)
        # Loader workers, for one. Other forks get no thread: they may be about to need to have only one.
        after_import("multiprocessing.util", lambda util: util.register_after_fork(self, Responder.start))

    def start(self) -> None:
        """Never raises: without the thread, the rank only shows no stack."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            with contextlib.suppress(OSError, RuntimeError, AttributeError):
                self._open_file()
                # Not a `threading.Thread`, which a program that joins all its threads would wait for.
                _thread.start_new_thread(self._run, ())

    def _run(self) -> None:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals() - {ASK_DUMP})
        self._native_id = _thread.get_native_id()
        self._name_thread()
        while True:
            question = _signal.sigwait({ASK_STACKS, ASK_RECORD})
            with contextlib.suppress(Exception):
                self._write(AWAKE)
                self._write(self._answer(question, self._main_thread))

    def _write(self, content: bytes) -> None:
        # Programs close descriptors that they do not know, and reuse the numbers.
        if not self._has_file():
            self._open_file()
            self._name_thread()
        os.write(self._fd, content)

    def _open_file(self) -> None:
        made = os.memfd_create(FILE_NAME)
        try:
            # To append, since the examiner empties it.
            self._fd = os.open(f"/proc/self/fd/{made}", os.O_WRONLY | os.O_APPEND)
        finally:
            os.close(made)
        self._inode = os.fstat(self._fd).st_ino
        if self._may_dump:
            faulthandler.register(ASK_DUMP, self._fd)

    def _has_file(self) -> bool:
        try:
            return os.fstat(self._fd).st_ino == self._inode
        except OSError:
            return False

    def _name_thread(self) -> None:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{self._native_id}/comm", "wb") as name:
            name.write(f"{THREAD_NAME}{self._fd}{'' if self._may_dump else NO_DUMP}".encode())

    def _yield_dump_signal(self) -> None:
        """A program that handles every signal must not get one from us."""
        install = _signal.signal

        @functools.wraps(install)
        def set_handler(number: int, handler: Any, /) -> Any:
            if number == ASK_DUMP and self._may_dump:
                self._may_dump = False
                self._name_thread()
                faulthandler.unregister(ASK_DUMP)
            return install(number, handler)

        _signal.signal = set_handler

    def _forked(self) -> None:
        if self._may_dump:
            faulthandler.unregister(ASK_DUMP)
        if self._has_file():
            os.close(self._fd)
        self._fd, self._native_id, self._main_thread = -1, 0, _thread.get_ident()
