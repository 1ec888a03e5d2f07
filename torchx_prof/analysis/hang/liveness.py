"""Tells a job that only shows no steps from one that is stuck."""

from __future__ import annotations

from torchx_prof.rundir.evidence import RankEvidence

# For this long, ranks may wait for one that is starting up or saving a window, whatever `hang_timeout` is.
_PATIENCE_S = 300


def idle_s(evidence: list[RankEvidence]) -> int:
    """Since any rank has ended a step."""
    return (
        min((rank.idle_ms for rank in evidence if rank.time_ns and rank.state != "ended"), default=0) // 1000
    )


def is_starting(evidence: list[RankEvidence]) -> bool:
    return all(rank.step is None for rank in evidence)


def stands(evidence: list[RankEvidence]) -> bool:
    """From one look: whether every rank has stood long enough for its place to mean something."""
    if not all(rank.stands for rank in evidence if rank.time_ns and rank.state != "ended"):
        return False
    stopped = any(rank.state == "stopped" for rank in evidence)
    return stopped or not is_at_work(evidence, evidence if is_starting(evidence) else None, idle_s(evidence))


def is_at_work(evidence: list[RankEvidence], again: list[RankEvidence] | None, limit_s: float) -> bool:
    """`again` is a second look, which a job needs that has ended no step."""
    latest = again or evidence
    if _collectives_flow(latest, limit_s / 2):
        return True
    saving = any(rank.in_profiler and not _is_in_a_call(rank) for rank in latest)
    loading = any(rank.step is None and _is_loading(rank) for rank in latest)
    if (saving or loading) and idle_s(latest) < _PATIENCE_S:
        return True
    if again is None:
        return False
    if not is_starting(again):
        return True
    moves = list(map(_place, evidence)) != list(map(_place, again))
    if any(rank.may_wait or _is_in_a_call(rank) for rank in again):
        return moves and idle_s(again) < _PATIENCE_S
    # Its steps may just not be ours to see, as in inference.
    return moves or any(rank.busy or _is_loading(rank) for rank in again)


def _collectives_flow(evidence: list[RankEvidence], within_s: float) -> bool:
    """As in a long evaluation: some began lately, and no rank has waited in one for long."""
    records = [(rank.record, rank.time_ns - within_s * 1e9) for rank in evidence if rank.record]
    lately = any(record.last_call_ns > since_ns for record, since_ns in records)
    return lately and not any(0 < record.waiting_since_ns < since_ns for record, since_ns in records)


def _is_in_a_call(rank: RankEvidence) -> bool:
    return bool(rank.record and rank.record.waiting_since_ns)


def _place(rank: RankEvidence) -> object:
    # A rank that waits may poll, at now this line and now that.
    helpers = [(helper.pid, helper.source) for helper in rank.helpers]
    return rank.rank, rank.state, rank.source if rank.may_wait else rank.stack, helpers


def _is_loading(rank: RankEvidence) -> bool:
    """Its Python has yet to start, or reads its libraries, or a child works for it."""
    if rank.state in ("silent", "unseen"):
        return True
    imports = (rank.busy or rank.in_kernel) and any(
        line.startswith("<frozen importlib") for line in rank.stack
    )
    return imports or any(helper.busy for helper in rank.helpers)
