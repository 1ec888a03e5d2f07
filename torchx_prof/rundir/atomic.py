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
    """Removes the draft if the block fails."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.part")
    try:
        yield draft
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to. It becomes `path` if the block ends without an error."""
    if not os.path.isdir(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    with _draft_of(path) as draft:
        yield draft
        draft.replace(path)


def write_json(path: Path, value: object) -> None:
    with _draft_of(path) as draft:
        _write_new(draft, value)
        draft.replace(path)


def _write_new(path: Path, value: object) -> None:
    """With few calls, since every rank makes them on one shared file system."""
    content = (json.dumps(value, indent=1) + "\n").encode()
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        file = os.open(path, flags, 0o666)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = os.open(path, flags, 0o666)
    try:
        while content:
            content = content[os.write(file, content) :]
    finally:
        os.close(file)


def create_json(path: Path, value: object) -> bool:
    """Write `path` unless it exists. Of any number of callers, on any hosts, exactly one gets True."""
    with _draft_of(path) as draft:
        _write_new(draft, value)
        try:
            try:
                os.link(draft, path)
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
                # Object-store mounts have no hard links.
                _write_new(path, value)
        except FileExistsError:
            return False
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
    return True


def read_small(path: str | os.PathLike[str]) -> bytes:
    """A whole file, with fewer calls than `Path.read_bytes` makes."""
    try:
        return _read_once(path)
    except OSError as error:
        # NFS says this when another host has replaced the file since it was opened.
        if error.errno != errno.ESTALE:
            raise
    return _read_once(path)


def _read_once(path: str | os.PathLike[str]) -> bytes:
    file = os.open(path, os.O_RDONLY)
    try:
        # This also makes a FUSE mount drop the size that it has cached, at which it would cut the read.
        size = os.fstat(file).st_size
        content = os.read(file, size + 1)
        while len(content) != size and (more := os.read(file, 2**16)):
            content += more
    finally:
        os.close(file)
    return content


def read_json(path: Path) -> dict[str, Any] | None:
    """None where there is no such object, yet or at all."""
    try:
        value = json.loads(read_small(path))
    except UNREADABLE:
        return None
    return value if isinstance(value, dict) else None
