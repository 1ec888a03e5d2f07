"""Finds where a JSON object or array ends, without building it."""

from __future__ import annotations

import re

import msgspec

from torchx_prof.traces.model import Unreadable

MAX_DEPTH = 256
_LONG_BYTES = 1 << 18

# The lookahead and its reference forbid backtracking, which Python 3.10 has no shorter way to say.
_OPEN_STRING = rb'"(?=([^"\\\n]*(?:\\.[^"\\\n]*)*))\1'
# A string must be followed by punctuation. That exposes an unescaped quote at once.
_UP_TO_BRACKET = re.compile(rb'[^"{}\[\]]*(?:' + _OPEN_STRING + rb'"(?=\s*[:,}\]])[^"{}\[\]]*)*')
_STRING_AT_END = re.compile(_OPEN_STRING + rb'(?:\\|"\s*)?\Z')


class Incomplete(Exception):
    """The data ends inside the value."""


class Malformed(Exception):
    """No further data could make this a value."""


def _is_sound_but_cut(data: memoryview) -> bool:
    """A shortcut: msgspec gets through a huge value far sooner than the loop below."""
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        return "truncated" in str(error)
    return False


def value_end(data: bytes, start: int) -> int:
    """The index after the object or array that opens at `start`."""
    if len(data) - start > _LONG_BYTES and _is_sound_but_cut(memoryview(data)[start:]):
        raise Incomplete
    depth, at = 0, start
    while at < len(data):
        char = data[at]
        if char in b"{[":
            depth += 1
            if depth > MAX_DEPTH:
                raise Unreadable(f"an event nests deeper than {MAX_DEPTH} levels, which no profiler writes")
        elif char in b"}]" and depth:
            depth -= 1
            if not depth:
                return at + 1
        elif depth and _STRING_AT_END.match(data, at):
            break
        else:
            raise Malformed
        skipped = _UP_TO_BRACKET.match(data, at + 1)
        assert skipped  # it matches the empty string too
        at = skipped.end()
    raise Incomplete
