"""Reads an attempt's step logs, also while the job writes them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import msgspec

from torchx_prof.analysis.history.model import History
from torchx_prof.analysis.units import plural
from torchx_prof.rundir import pulse, step_log
from torchx_prof.rundir.folder import Attempt
from torchx_prof.rundir.step_log import Batch

_DECODER = msgspec.json.Decoder(Batch)


def load_history(attempt: Attempt, running: bool) -> tuple[History | None, list[str]]:
    """None where no step was logged. The notes are on what could not be read."""
    pulses, appended = (
        {path.name.removesuffix(suffix): path for path in pulse.files_in(attempt.watch, suffix)}
        for suffix in (pulse.SUFFIX, step_log.SUFFIX)
    )
    notes, damaged = [], 0

    def logs_of(node: str) -> list[Batch]:
        nonlocal damaged
        batches = []
        try:
            for line in filter(bytes.strip, _lines(pulses.get(node), appended.get(node))):
                try:
                    batches.append(_DECODER.decode(line))
                except (msgspec.DecodeError, UnicodeDecodeError):
                    damaged += 1
        except OSError as error:
            notes.append(f"The step log {node}{step_log.SUFFIX} cannot be read: {error.strerror}.")
        return step_log.join_batches(batches)

    history = History(log for node in sorted({*pulses, *appended}) for log in logs_of(node))
    # A running job may be in the middle of a line.
    if damaged and not running:
        notes.append(f"The step log has gaps, for {plural(damaged, 'damaged line')}.")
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
