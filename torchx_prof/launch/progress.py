"""Where a running job is, from its nodes' pulses."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, replace

from torchx_prof.analysis.units import duration
from torchx_prof.rundir import pulse
from torchx_prof.rundir.pulse import NodePulse
from torchx_prof.rundir.status import RankStatus, steps_seen

# A pulse up to this old is on time, allowing for clocks that differ.
_ON_TIME_S = 5 * pulse.INTERVAL_S


@dataclass(frozen=True)
class Progress:
    step: int  # the one now running on the rank that is furthest behind
    steps_per_s: float | None  # over the last ten seconds of steps
    since_last_step_s: float  # the longest of any rank
    silent_hosts: list[str]  # those whose pulse has stopped

    def __str__(self) -> str:
        words = [f"at step {self.step:,}"]
        if rate := self.steps_per_s:
            figure = f"{rate:.3g}" if rate < 1000 else f"{rate:,.0f}"
            words.append(f"{figure} steps/s ({duration(1e9 / rate)} a step)")
        words.append(f"last step {self.since_last_step_s:,.1f} s ago")
        if hosts := self.silent_hosts:
            words.append(f"no word from {hosts[0]}" + (f" and {len(hosts) - 1} more" if hosts[1:] else ""))
        return ", ".join(words)


def progress_of(nodes: list[NodePulse], now_ns: int) -> Progress | None:
    """None until a rank that still runs has ended a step."""
    running = [(node, r) for node in nodes for r in node.ranks if r.step is not None and not r.ended]
    if not running:
        return None
    silent = {node.host for node, _ in running if now_ns - node.time_ns > _ON_TIME_S * 1e9}
    # By each node's own clock, unless it is silent.
    idle_ns = max((now_ns if n.host in silent else n.time_ns) - rank.last_step_ns for n, rank in running)
    lengths = [rank.step_us for _, rank in running if rank.step_us]
    return Progress(
        min(rank.step or 0 for _, rank in running),
        1e6 / statistics.median(lengths) if lengths else None,
        round(max(idle_ns, 0) / 1e9, 3),
        sorted(silent),
    )


def with_latest_counts(ranks: list[RankStatus], nodes: list[NodePulse]) -> list[RankStatus]:
    """A watched rank does not rewrite its status for mere progress."""
    counts = {rank.rank: rank.steps_seen for node in nodes for rank in node.ranks}

    def updated(rank: RankStatus) -> RankStatus:
        if (count := counts.get(rank.rank, 0)) <= rank.steps_seen:
            return rank
        reason = rank.reason and rank.reason.replace(steps_seen(rank.steps_seen), steps_seen(count))
        return replace(rank, steps_seen=count, reason=reason)

    return list(map(updated, ranks))
