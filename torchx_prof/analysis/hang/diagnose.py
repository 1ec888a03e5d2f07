"""One verdict on a hang, and the ranks grouped by their stacks."""

from __future__ import annotations

from collections import Counter, defaultdict

from torchx_prof.analysis.hang import sentence
from torchx_prof.analysis.hang.calls import Calls
from torchx_prof.analysis.hang.culprits import Culprits
from torchx_prof.rundir.evidence import RankEvidence
from torchx_prof.rundir.hangs import Hang, StackGroup

# Past these, a group has its ranks and its stack alone. A job that runs may have as many stacks as ranks.
_DETAILED_GROUPS = 16


def diagnose(evidence: list[RankEvidence]) -> Hang:
    culprits = Culprits(evidence)
    ranks = sorted(culprits.faults)
    step = first_step_running(evidence)
    hang = Hang(step, ranks, "", stack_groups(evidence, culprits.calls, set(ranks)))
    if ranks:
        first, fault = culprits.everyone[ranks[0]], culprits.faults[ranks[0]]
        hang.cause, wait = sentence.blame(culprits)
        hang.kind = "loader" if fault.kind == "absent" and sentence.stuck_worker(first) else fault.kind
        hang.hosts = sentence.hosts_of(culprits.everyone[rank] for rank in ranks)
        hang.source, hang.collective = sentence.source_of(first, fault), wait and wait.words
    else:
        hang.cause = sentence.no_blame(culprits)
        if culprits.standoffs:
            hang.kind, hang.collective = culprits.standoffs[0].kind, culprits.standoffs[0].sides[0][0].words
    from_dumps = not any(rank.time_ns for rank in evidence)
    when = "" if from_dumps else " before its first step ends" if step is None else f" in step {step}"
    hang.text = f"The job hangs{when}: {hang.cause}."
    hang.advice = sentence.ADVICE["idle" if from_dumps and hang.kind == "absent" else hang.kind]
    return hang


def shows_a_wait(evidence: list[RankEvidence]) -> bool:
    return bool(Calls({rank.rank: rank for rank in evidence}).waits)


def first_step_running(evidence: list[RankEvidence]) -> int | None:
    """That of the rank that is furthest behind. One that cannot answer may not have told its last steps."""
    answered = [rank.step for rank in evidence if rank.state == "running" and rank.step is not None]
    return min(answered or (rank.step for rank in evidence if rank.step is not None), default=None)


def stack_groups(
    evidence: list[RankEvidence],
    calls: Calls | None = None,
    culprits: frozenset[int] | set[int] = frozenset(),
) -> list[StackGroup]:
    """The culprits' come first, and then the largest."""
    alike: dict[object, list[RankEvidence]] = defaultdict(list)
    waits = {rank: own[0] for rank, own in (calls.waits if calls else {}).items()}
    for rank in evidence:
        wait = waits.get(rank.rank)
        # Without stacks, as in a dump, the call takes their place. Sibling groups share their title.
        place = tuple(rank.stack) or (wait and (wait.group.title, wait.call.operation, wait.call.source))
        alike[rank.rank in culprits, rank.state, place, rank.remark].append(rank)
    groups: list[StackGroup] = []
    for ranks in sorted(alike.values(), key=lambda ranks: (ranks[0].rank not in culprits, -len(ranks))):
        first, wait = ranks[0], waits.get(ranks[0].rank)
        stack = first.stack or ([wait.call.source] if wait and wait.call.source else [])
        group = StackGroup([rank.rank for rank in ranks], stack, first.state, sentence.hosts_of(ranks))
        calls_in = Counter(waits[rank.rank].words for rank in ranks if rank.rank in waits)
        group.waits_in, group.remark = next(iter(calls_in.most_common(1)), [None])[0], first.remark
        if len(groups) < _DETAILED_GROUPS:
            group.native, group.threads = first.native, first.threads
            group.helpers, group.gpus = first.helpers, first.gpus
        groups.append(group)
    return groups
