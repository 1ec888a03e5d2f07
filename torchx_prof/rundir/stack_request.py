"""Asks every rank of a running job for its evidence. `stacks` and the job's own hang watch both do so."""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchx_prof.rundir import mailbox, typed
from torchx_prof.rundir.atomic import create_json

SUFFIX = ".stacks.jsonl"  # of a node's answers
Purpose = Literal["stacks", "hang", "cancel"]


@dataclass
class StackRequest:
    number: int  # from 1
    purpose: Purpose  # with `cancel`, the ranks end their programs
    asker: int | None = None  # the rank whose hang watch asks


def latest(watch: Path) -> StackRequest | None:
    """Raises OSError."""
    return typed.or_none(StackRequest, mailbox.read(watch)[mailbox.STACKS])


def post(watch: Path, purpose: Purpose, asker: int | None = None) -> int:
    """The request's number. Raises OSError."""
    descriptor = mailbox.open_to_write(watch)
    try:
        before = latest(watch)
        for number in itertools.count(before.number + 1 if before else 1):
            # Of two at once, only one creates this file. An answer to the later serves both.
            if create_json(watch / f"stacks-{number}.json", {"purpose": purpose}):
                break
        mailbox.write(descriptor, mailbox.STACKS, StackRequest(number, purpose, asker))
    finally:
        os.close(descriptor)
    return number
