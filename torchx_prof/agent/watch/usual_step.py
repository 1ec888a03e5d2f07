"""Learns how long a step usually takes, and so when one has overrun and when the pace has changed."""

from __future__ import annotations

import collections

_REMEMBERED = 31
_FEWEST = 5
_RELEARN_EVERY = 8
# A step overruns at this factor, by at least this much, and by this many times the spread of the usual ones.
_FACTOR = 1.5
_LEAST_EXCESS_NS = 20_000_000
_SPREADS = 4
# So many overruns in a row are the new usual.
_IN_A_ROW = 3
_NEW_PACE = 1.12


class UsualStep:
    def __init__(self) -> None:
        self.length_ns = 0
        self.limit_ns: int | None = None  # None until enough steps are known
        self._lengths: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)
        self._until_relearning = _FEWEST
        self._overruns_in_a_row = 0
        self._pace_ns = 0
        self.pace_is_new = False  # until the reader sets it back

    def add(self, length_ns: int) -> bool:
        """Whether this step has overrun."""
        self._lengths.append(length_ns)
        overran = self.limit_ns is not None and length_ns > self.limit_ns
        self._overruns_in_a_row = self._overruns_in_a_row + 1 if overran else 0
        self._until_relearning -= 1
        if self._overruns_in_a_row == _IN_A_ROW:
            self._overruns_in_a_row = 0
            self._lengths = collections.deque(list(self._lengths)[-_IN_A_ROW:], maxlen=_REMEMBERED)
            self._relearn()
        elif not self._until_relearning:
            self._relearn()
        return overran

    def _relearn(self) -> None:
        self._until_relearning = _RELEARN_EVERY
        ordered = sorted(self._lengths)
        self.length_ns = usual = ordered[len(ordered) // 2]
        # From the lower half, which pauses leave alone.
        spread = usual - ordered[len(ordered) // 6]
        self.limit_ns = max(int(_FACTOR * usual), usual + max(_LEAST_EXCESS_NS, _SPREADS * spread))
        if not self._pace_ns / _NEW_PACE <= usual <= self._pace_ns * _NEW_PACE:
            self._pace_ns, self.pace_is_new = usual, True
