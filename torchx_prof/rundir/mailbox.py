"""The one file that the nodes poll. It has a slot for the latest request of each kind.

It is overwritten in place. NFS checks a file with its server at each open, whereas a new name can stay
hidden for a minute behind a cached look-up.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from torchx_prof import json_lines

NAME = "request"
WINDOW, STACKS = _SLOTS = range(2)
_SLOT_SIZE = 256


def open_to_write(watch: Path) -> int:
    """With O_CREAT, an open passes by a cached look-up that found nothing."""
    mailbox = os.open(watch / NAME, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        os.ftruncate(mailbox, len(_SLOTS) * _SLOT_SIZE)
    except OSError:
        os.close(mailbox)
        raise
    return mailbox


def write(mailbox: int, slot: int, request: object) -> None:
    os.pwrite(mailbox, json_lines.encode(**vars(request)).ljust(_SLOT_SIZE), slot * _SLOT_SIZE)


def read(watch: Path) -> list[dict[str, Any] | None]:
    """Each slot's fields. Raises OSError."""
    mailbox = os.open(watch / NAME, os.O_RDONLY)
    try:
        content = os.read(mailbox, len(_SLOTS) * _SLOT_SIZE)
    finally:
        os.close(mailbox)
    return [json_lines.decode(content[slot * _SLOT_SIZE :][:_SLOT_SIZE].rstrip(b"\0")) for slot in _SLOTS]
