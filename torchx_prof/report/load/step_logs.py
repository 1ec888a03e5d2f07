"""Reads an attempt's step logs, also while the job writes them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from torchx_prof.analysis.history.digest import digest_of
from torchx_prof.analysis.history.model import History
from torchx_prof.analysis.history.packing import TextLog, join_texts
from torchx_prof.analysis.units import plural
from torchx_prof.report.load.reading import telling_of_kills
from torchx_prof.report.model import StepLog
from torchx_prof.rundir import pulse, step_log
from torchx_prof.rundir.folder import Attempt, RunDir
from torchx_prof.rundir.step_log import Batch

if TYPE_CHECKING:
    from concurrent.futures import Future

_DECODER, _TEXT_DECODER = msgspec.json.Decoder(Batch), msgspec.json.Decoder(TextLog)
# With more ranks, the log is analysed as it is loaded, and only the results stay in memory.
_MOST_RANKS_KEPT = 256
_GAPS = "The step log has gaps"


class StepLogReader:
    """Where `jobs` allows, another process reads a large job's log while the summaries are loaded."""

    def __init__(self, run: RunDir, asked: int | None, jobs: int) -> None:
        self._run = run
        self._begun: dict[tuple[int, bool], Future[StepLog]] = {}
        if jobs < 2 or run.manifest["world_size"] <= _MOST_RANKS_KEPT:
            return
        attempt, options = run.attempt(asked), run.manifest.get("options")
        if attempt.watch.exists():
            from concurrent.futures import ProcessPoolExecutor

            # A guess, since the statuses are not read yet.
            triggered = isinstance(options, dict) and bool(options.get("slow_trigger"))
            pool = ProcessPoolExecutor(1)
            future = pool.submit(_read, attempt, False, triggered)
            self._begun = {(attempt.number, each): future for each in (False, triggered)}
            pool.shutdown(wait=False)

    def reading(self, attempt: int, running: bool, triggered: bool) -> Callable[[], StepLog]:
        """`triggered` is whether a status has a triggered window, which may yet turn out to be unreadable."""
        if (future := self._begun.get((attempt, triggered))) is None:
            # At once, so that the summaries can reuse the memory that it gives back.
            log = _read(self._run.attempt(attempt), running, triggered)
            return lambda: log

        @functools.cache
        def result() -> StepLog:
            with telling_of_kills():
                log = future.result()
            return log._replace(
                notes=[note for note in log.notes if not (running and note.startswith(_GAPS))]
            )

        return result


def _read(attempt: Attempt, running: bool, triggered: bool) -> StepLog:
    history, notes = load_history(attempt, running)
    if history is None or len(history.ranks) <= _MOST_RANKS_KEPT:
        return StepLog(history, notes)
    digests = {each: digest_of(history, each) for each in {False, triggered}}
    history.drop_tables({rank for digest in digests.values() for rank in digest.first_named()})
    return StepLog(history, notes, digests)


def load_history(attempt: Attempt, running: bool) -> tuple[History | None, list[str]]:
    """None where no step was logged. The notes are on what could not be read."""
    pulses, appended = (
        {path.name.removesuffix(suffix): path for path in pulse.files_in(attempt.watch, suffix)}
        for suffix in (pulse.SUFFIX, step_log.SUFFIX)
    )
    notes, damaged = [], 0

    def logs_of(node: str) -> Sequence[Batch | TextLog]:
        nonlocal damaged
        lines: list[bytes] = []
        try:
            lines += filter(bytes.strip, _lines(pulses.get(node), appended.get(node)))
        except OSError as error:
            notes.append(f"The step log {node}{step_log.SUFFIX} cannot be read: {error.strerror}.")
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            if logs := join_texts(list(map(_TEXT_DECODER.decode, lines))):
                return logs
        batches = []
        for line in lines:
            try:
                batches.append(_DECODER.decode(line))
            except (msgspec.DecodeError, UnicodeDecodeError):
                damaged += 1
        return step_log.join_batches(batches)

    history = History(log for node in sorted({*pulses, *appended}) for log in logs_of(node))
    # A running job may be in the middle of a line.
    if damaged and not running:
        notes.append(f"{_GAPS}, for {plural(damaged, 'damaged line')}.")
    return history if history.ranks else None, notes


def has_steps(attempt: Attempt) -> bool:
    return any(rank.step is not None for node in pulse.read_pulses(attempt.watch) for rank in node.ranks)


def _lines(latest: Path | None, log: Path | None) -> Iterator[bytes]:
    # The pulse first: lines that move from it into the log meanwhile are then read twice, and not missed.
    unappended = pulse.unappended_lines(latest) if latest else []
    if log is not None:
        with log.open("rb") as file:
            yield from file
    yield from unappended
