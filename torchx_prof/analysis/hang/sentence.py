"""Puts a hang's cause into one sentence, which names the ranks at fault and no others."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from torchx_prof.analysis.hang.calls import Wait
from torchx_prof.analysis.hang.culprits import Culprits, Fault, Standoff
from torchx_prof.analysis.units import number_list, shortened
from torchx_prof.rundir.evidence import Helper, RankEvidence

_MOST_CLAUSES = 3
_MOST_HOSTS = 3
_LONGEST_LINE = 120
_LOADER = "torch/utils/data/dataloader.py:"
_PLURALS = {"is": "are", "has": "have", "holds": "hold", "waits": "wait", "does": "do", "uses": "use"}
ADVICE = {
    "stopped": "Find what sent SIGSTOP, or which debugger is attached. `kill -CONT` lets the process go on.",
    "gil": "Look at the native call on that line. With py-spy installed, `stacks` shows its C frames.",
    "raised": "Read the exception in that rank's log. A thread or an exit handler keeps the process alive.",
    "gpu": "Check `nvidia-smi` and `dmesg` on that host for an Xid error, and exclude the host.",
    "behind": "Look for a CUDA error in that rank's log, and for an Xid error in its host's `dmesg`.",
    "mismatch": "Every member must make the same calls, with the same sizes and in the same order.",
    "deadlock": "Every rank must call its groups in the same order. Look for a branch that only some take.",
    "absent": "Look at what is done there, and for a branch that not all ranks take.",
    "idle": "Read those ranks' logs. A dump has no stack of the moment, which `torchx-prof stacks` gives.",
    "loader": "Look at what the worker does there. DataLoader's `timeout` turns such a wait into an error.",
    "ended": "Find out why it left early. Ranks with different numbers of batches do that.",
    "silent": "Check whether its host is up, and can reach the run folder.",
    "no_dump": "Read that rank's log: a rank that has died or is frozen writes no dump.",
    "unfinished": "Suspect the network or a GPU. `NCCL_DEBUG=INFO` and the hosts' `dmesg` tell more.",
    "unknown": "Compare the stacks. A send or receive of gloo's is in no Flight Recorder.",
}


def stuck_worker(rank: RankEvidence) -> Helper | None:
    """The worker that a rank in its DataLoader waits for."""
    if not any(line.startswith(_LOADER) for line in rank.stack):
        return None
    return next((each for each in rank.helpers if each.state == "stopped" or each.loads), None)


def source_of(rank: RankEvidence, fault: Fault) -> str | None:
    worker = stuck_worker(rank)
    return (worker and worker.source) or rank.source or (fault.wait and fault.wait.call.source)


def blame(culprits: Culprits) -> tuple[str, Wait | None]:
    """The sentence, and the call in which most of the others wait."""
    alike: dict[tuple[str, str], list[int]] = defaultdict(list)
    for number, fault in sorted(culprits.faults.items()):
        alike[_predicate(culprits.everyone[number], fault)].append(number)
    if len(alike) > 1 and {fault.kind for fault in culprits.faults.values()} == {"behind"}:
        alike = {("has", "fallen behind on the GPU"): sorted(culprits.faults)}
    clauses = [
        f"{who(ranks, culprits.everyone)} {_PLURALS.get(verb, verb) if ranks[1:] else verb} {rest}"
        for (verb, rest), ranks in list(alike.items())[:_MOST_CLAUSES]
    ]
    if more := [rank for ranks in list(alike.values())[_MOST_CLAUSES:] for rank in ranks]:
        clauses.append(f"{number_list('rank', more)} {'are' if more[1:] else 'is'} at fault too")
    waiting, wait = _the_others(culprits)
    return "; ".join(clauses) + waiting, wait


def no_blame(culprits: Culprits) -> str:
    everyone = culprits.everyone
    if culprits.standoffs:
        return _standoff(culprits.standoffs[0], everyone)
    if missing := culprits.missing:
        return f"no rank can be named, with no evidence from {len(missing):,} of the {len(everyone):,} ranks"
    places = {rank.source for rank in everyone.values() if rank.state != "ended"}
    if len(places) == 1 and (place := places.pop()):
        return f"every rank waits at {shortened(place, _LONGEST_LINE)}, and none stands out"
    return "no rank stands out from those that wait"


def who(ranks: list[int], everyone: dict[int, RankEvidence]) -> str:
    hosts = hosts_of(everyone[rank] for rank in ranks)
    place = ", ".join(hosts) if len(hosts) <= _MOST_HOSTS else f"{hosts[0]} and {len(hosts) - 1:,} more hosts"
    named = f"ranks {ranks[0]} and {ranks[1]}" if len(ranks) == 2 else number_list("rank", ranks)
    return named + (f" on {place}" if hosts else "")


def hosts_of(ranks: Iterable[RankEvidence]) -> list[str]:
    return list(dict.fromkeys(rank.host for rank in ranks if rank.host))


def _at(source: str | None) -> str:
    return f" at {shortened(source, _LONGEST_LINE)}" if source else ""


def _sized(wait: Wait) -> str:
    return wait.words + _size(wait)


def _size(wait: Wait) -> str:
    return f" with {shortened(wait.call.size)}" if wait.call.size else ""


def _predicate(rank: RankEvidence, fault: Fault) -> tuple[str, str]:
    """A verb in the singular, and the rest."""
    at = _at(rank.source or (fault.wait and fault.wait.call.source))
    if fault.wait is not None:
        if fault.kind == "behind":
            return "has", f"fallen behind on the GPU, in {fault.wait.words}{at}"
        if fault.instead_of is None:
            return "has", f"entered {fault.wait.words}{at} out of turn"
        others = f"`{shortened(fault.instead_of.call.operation)}`{_size(fault.instead_of)}"
        return "has", f"entered {_sized(fault.wait)}{at}, a mismatch with the others' {others}"
    if fault.kind == "absent" and (worker := stuck_worker(rank)):
        doing = (
            "is stopped"
            if worker.state == "stopped"
            else "holds the GIL"
            if worker.state == "gil"
            else "is stuck"
        )
        return "waits", f"for a loader worker that {doing}{_at(worker.source) or f', from the loop{at}'}"
    inside = ", in a system call that cannot be interrupted" if rank.in_kernel else ""
    stuck = ("is", f"stuck{at}{inside}") if rank.stack else ("has", "stopped making collective calls")
    return {
        "stopped": ("is", f"stopped by a signal or a debugger{at}"),
        "gil": ("holds", f"the GIL in native code{at}"),
        "raised": ("has", f"raised {shortened(rank.raised or '')} and not exited"),
        "gpu": ("uses", "a GPU that does not answer NVML"),
        "ended": ("has", f"ended ({shortened(rank.remark or 'its process is gone', _LONGEST_LINE)})"),
        "silent": ("does", "not answer" + (f" ({rank.remark})" if rank.remark else "")),
        "no_dump": ("has", f"left {rank.remark or 'no dump'}"),
    }.get(fault.kind, stuck)


def _the_others(culprits: Culprits) -> tuple[str, Wait | None]:
    direct, waiting = culprits.graph.waiting_for(culprits.faults)
    kinds = {fault.kind for fault in culprits.faults.values()}
    if not direct or kinds == {"mismatch"}:
        return "", next((fault.instead_of for fault in culprits.faults.values()), None)
    waits = {wait.words: wait for wait in direct.values() if wait}
    # A collective tells more than the sends that it holds up.
    counts = Counter(wait.words for wait in direct.values() if wait)
    words = max(counts, key=lambda each: (not waits[each].call.is_p2p, counts[each]), default=None)
    places = Counter(culprits.everyone[rank].source for rank in direct)
    where = f" in {words}" if words else _at(places.most_common(1)[0][0])
    text = f", while {'others wait' if len(direct) > 1 else 'another waits'}{where}"
    return text + (", and more wait for those" if len(waiting) > len(direct) else ""), waits.get(words or "")


def _standoff(standoff: Standoff, everyone: dict[int, RankEvidence]) -> str:
    if standoff.kind == "unfinished":
        wait, ranks = standoff.sides[0]
        return f"{wait.words} does not finish though every member has entered it ({who(ranks, everyone)})"
    sides = [
        f"{who(ranks, everyone)} in {_sized(wait)}{_at(everyone[ranks[0]].source or wait.call.source)}"
        for wait, ranks in standoff.sides[:_MOST_CLAUSES]
    ]
    what = "the calls are a mismatch" if standoff.kind == "mismatch" else "ranks wait for each other"
    return f"{what}, and no side stands out as its cause: {'; '.join(sides)}"
