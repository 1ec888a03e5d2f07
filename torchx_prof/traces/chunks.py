"""A file's bytes in pieces of bounded size, unpacked if it is gzipped."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from pathlib import Path

# Small enough for a piece and its decoded events to stay in the cache, and for malloc to reuse its memory.
CHUNK_BYTES = 120 << 10
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WINDOW = 16 + zlib.MAX_WBITS


class Chunks:
    """Damage ends the iteration and sets `damage`, so that a reader keeps what came before it."""

    def __init__(self, path: Path, size: int = CHUNK_BYTES) -> None:
        self._path = path
        self._size = size
        self.damage: str | None = None

    def __iter__(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            gzipped = file.read(2) == _GZIP_MAGIC
            file.seek(0)
            if gzipped:
                yield from self._unpack(iter(lambda: file.read(self._size // 8 + 1), b""))
            else:
                yield from iter(lambda: file.read(self._size), b"")

    def _unpack(self, packed: Iterator[bytes]) -> Iterator[bytes]:
        member = zlib.decompressobj(_GZIP_WINDOW)
        try:
            for data in packed:
                while data:
                    if member.eof:
                        member = zlib.decompressobj(_GZIP_WINDOW)
                    if chunk := member.decompress(data, self._size):
                        yield chunk
                    data = member.unused_data.lstrip(b"\0") if member.eof else member.unconsumed_tail
            if chunk := member.flush():
                yield chunk
        except zlib.error as error:
            self.damage = f"its gzip data is damaged ({error})"
        else:
            self.damage = None if member.eof else "its gzip data ends early"
