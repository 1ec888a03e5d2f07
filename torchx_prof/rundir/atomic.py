"""Writes that appear whole or not at all, with the permissions of the user's umask."""

from __future__ import annotations

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# What reading a missing or damaged JSON file can raise.
UNREADABLE = (OSError, ValueError, KeyError, TypeError, RecursionError)


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.part")
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to. It becomes `path` if the block ends without an error."""
    with _draft_of(path) as draft:
        yield draft
        draft.replace(path)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=1) + "\n")


def create_json(path: Path, value: object) -> bool:
    """Write `path` unless it exists. Of any number of callers, on any hosts, exactly one gets True."""
    text = json.dumps(value, indent=1) + "\n"
    with _draft_of(path) as draft:
        draft.write_text(text)
        try:
            try:
                os.link(draft, path)
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
                # Object-store mounts have no hard links.
                with path.open("x") as file:
                    file.write(text)
        except FileExistsError:
            return False
    return True


def read_json(path: Path) -> dict[str, Any] | None:
    """None where there is no such object, yet or at all."""
    try:
        value = json.loads(path.read_bytes())
    except UNREADABLE:
        return None
    return value if isinstance(value, dict) else None
