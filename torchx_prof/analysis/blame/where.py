"""Names the part of the program that some lost time lies in."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from torchx_prof.analysis.units import duration, shortened

if TYPE_CHECKING:
    from torchx_prof.analysis.job.rank_step import PlaceTimes

# A place is named from this share of the time. If none has as much, the largest is, from the smaller share.
_EXPLAINED, _LARGEST = 0.4, 0.2
# The places around the slow one hold about as much.
_AS_MUCH = 0.8
_TORCHS_LOADING = "enumerate(DataLoader)#"


class Where(Struct, frozen=True):
    range: str | None = None  # the program's own range, or else the phase
    operator: str | None = None  # or else the CUDA call, or else the kernel
    source: str | None = None
    phase: str | None = None
    call: str | None = None


class Located(NamedTuple):
    where: Where = Where()
    ns: int = 0  # the least that any of its parts holds

    @property
    def words(self) -> str:
        """Like "in `forward` at train.py:42 in loss". Empty if the place is unknown."""
        where = self.where
        inner = where.operator and where.call and where.call != where.operator
        # Beside the program's own line, torch's long name for the phase adds nothing.
        outer = "data" if where.source and (where.range or "").startswith(_TORCHS_LOADING) else where.range
        names = dict.fromkeys(filter(None, [outer, where.operator, where.call if inner else None]))
        words = ["in " + " > ".join(f"`{shortened(name)}`" for name in names)] if names else []
        return " ".join(words + ([f"at {shortened(where.source, 100)}"] if where.source else []))

    @property
    def site(self) -> str:
        """`words` without the operator, for findings that have named what runs there."""
        return Located(Where(self.where.range, source=self.where.source)).words

    def clause(self, lost_ns: int) -> str:
        """To follow an amount of lost time."""
        if not self.words:
            return ""
        return f", {self.words}" if self.ns >= 0.9 * lost_ns else f", {duration(self.ns)} of it {self.words}"


def locate_time(times: PlaceTimes, lost_ns: int) -> Located:
    best: dict[str, tuple[int, str]] = {}
    for kind, named in times.items():
        if named and (most := max(named.values())) >= _LARGEST * lost_ns and most > 0:
            best[kind] = next((ns, name) for name, ns in named.items() if ns >= _AS_MUCH * most)
    if not best:
        return Located()
    least = min(_EXPLAINED * lost_ns, max(ns for ns, _ in best.values()))
    found = {kind: pair for kind, pair in best.items() if pair[0] >= least}

    def first(*kinds: str) -> tuple[int, str] | tuple[int, None]:
        return next((found[kind] for kind in kinds if kind in found), (lost_ns, None))

    chosen = [first("range", "phase"), first("operator", "call", "kernel"), first("source"), first("call")]
    range_, operator, source, call = (name for _, name in chosen)
    return Located(Where(range_, operator, source, first("phase")[1], call), min(ns for ns, _ in chosen))
