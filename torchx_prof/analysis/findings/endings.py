"""The findings on a job that hangs or has died. They come before all others."""

from __future__ import annotations

from msgspec import Struct

from torchx_prof.analysis.blame.where import Where
from torchx_prof.analysis.findings.finding import Finding
from torchx_prof.analysis.units import shortened, size
from torchx_prof.rundir.crash import Allocator, Crash, HostMemory
from torchx_prof.rundir.hangs import Hang, HangRecord
from torchx_prof.rundir.status import RankStatus

_NEAR_THE_LIMIT = 0.8
_LONGEST_MESSAGE = 200


class FirstFailure(Struct):
    rank: int
    host: str | None
    exit_code: int | None
    step: int | None = None
    exception: str | None = None
    message: str | None = None
    source: str | None = None
    stack: list[str] = []
    signal: str | None = None
    allocator: Allocator | None = None
    memory: HostMemory | None = None
    follows_peer: bool = False  # it only lost a peer, and that peer's end is not on record
    text: str = ""


class Pause(Struct):
    step: int | None
    duration_ns: int | None
    ranks: list[int]
    source: str | None
    text: str


def hang_finding(hang: Hang) -> Finding:
    evidence = {"cause": hang.kind, "step": hang.step, "collective": hang.collective}
    return Finding(
        "hang", hang.text, hang.advice, 0, hang.ranks, dict(evidence), where=Where(source=hang.source)
    )


def pause_of(record: HangRecord) -> Pause:
    hang, lasted_s = record.hang, record.lasted_s
    length = f"over {record.idle_s:,} s" if lasted_s is None else f"{lasted_s:,} s"
    when = "before its first step ended" if hang.step is None else f"in step {hang.step}"
    text = f"The job paused for {length} {when}, and went on. During the pause: {hang.cause}."
    return Pause(hang.step, lasted_s and lasted_s * 10**9, hang.ranks, hang.source, text)


def first_failure(statuses: list[RankStatus], vanished: list[RankStatus]) -> FirstFailure | None:
    """`vanished` are the ranks whose supervisor recorded no end, though the job has failed."""
    crashed = [(status.crash, status) for status in statuses if status.crash]
    first = min(crashed, key=lambda pair: (pair[0].follows_peer, pair[0].time_ns), default=None)
    if first is not None and not first[0].follows_peer:
        return _told(first[1], first[0])
    if len({status.host for status in vanished}) == 1:
        how = "recorded no end: its supervisor was killed, or could not write to the run folder"
        return _told(vanished[0], vanished[0].crash or Crash(0), how)
    if first is None:
        return None
    left = [
        s for s in statuses if s.exit_code == 0 and s.steps_seen and 0 < (s.ended_ns or 0) < first[0].time_ns
    ]
    if 0 < 2 * len(left) <= len(statuses):
        earliest = min(left, key=lambda status: status.ended_ns or 0)
        return _told(earliest, Crash(0), "exited with code 0 while other ranks still needed it")
    return _told(first[1], first[0])


def failure_finding(failure: FirstFailure) -> Finding:
    ranks = [] if failure.follows_peer else [failure.rank]
    evidence = {"exception": failure.exception, "signal": failure.signal, "step": failure.step}
    return Finding(
        "failure",
        failure.text,
        _advice(failure),
        0,
        ranks,
        dict(evidence),
        where=Where(source=failure.source),
    )


def _told(status: RankStatus, crash: Crash, how: str | None = None) -> FirstFailure:
    failure = FirstFailure(status.rank if crash.rank is None else crash.rank, status.host, status.exit_code)
    for name in ("step", "exception", "source", "stack", "signal", "allocator", "memory", "follows_peer"):
        setattr(failure, name, getattr(crash, name))
    failure.message = crash.message or None
    who = f"Rank {failure.rank}" + (f" on {status.host}" if status.host else "")
    sentences = f"{who} {how or _death(crash, status)}.", _allocator(crash.allocator), _memory(crash.memory)
    failure.text = " ".join(filter(None, sentences))
    return failure


def _death(crash: Crash, status: RankStatus) -> str:
    when = "" if crash.step is None else f" in step {crash.step}"
    at = f" at {shortened(crash.source, 120)}" if crash.source else ""
    if crash.signal is not None:
        return f"failed first: it was killed by {crash.signal}{when and f'{when} or soon after'}"
    if crash.exception is None:
        ending = (status.ending or "").removeprefix("the program ")
        how = ending if ending.startswith("could not start") else f"exited with code {status.exit_code}"
        return f"failed first: it {how}{when}{at}"
    message = crash.message.partition("\n")[0]
    # The allocator's figures say the same as the rest of that message.
    message = message.partition(" GPU ")[0] if crash.allocator else message
    said = crash.exception + (
        f": {shortened(message, _LONGEST_MESSAGE).removesuffix('.')}" if message else ""
    )
    return (
        f"{'was the first to lose a peer' if crash.follows_peer else 'failed first'}{when}{at}, with {said}"
    )


def _allocator(allocator: Allocator | None) -> str | None:
    if allocator is None:
        return None
    held = f"{size(allocator.allocated_bytes)} allocated and {size(allocator.reserved_bytes)} reserved"
    return f"GPU {allocator.device} had {held}, of {size(allocator.total_bytes)}."


def _memory(memory: HostMemory | None) -> str | None:
    if memory is None or not memory.rss:
        return None
    text = f"Its last memory readings were {', '.join(map(size, memory.rss))}"
    text += (
        f"; the job had {size(memory.job)} on that host, of a limit of"
        if memory.job
        else ", against the job's limit of"
    )
    killer = " The kernel killed a process of the job for lack of memory." if memory.oom_killed else ""
    return f"{text} {size(memory.limit)}{'' if memory.job else ' on that host'}.{killer}"


def _advice(failure: FirstFailure) -> str:
    if (allocator := failure.allocator) is not None:
        advice = "Use a smaller batch, activation checkpointing or more sharding."
        if allocator.reserved_bytes - allocator.allocated_bytes > 0.1 * allocator.total_bytes:
            advice = "Much is reserved and unused: try `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
        if allocator.snapshot is None:
            return f"{advice} With `profile_memory`, an error inside a window also leaves a snapshot."
        return f"{advice} PyTorch's memory viewer opens the snapshot, `{allocator.snapshot}`."
    if (memory := failure.memory) is not None:
        if memory.oom_killed or max(memory.job or 0, *memory.rss, 0) >= _NEAR_THE_LIMIT * memory.limit:
            return "Ask for more memory, or use fewer loader workers."
        return "Other processes share that limit. The host's `dmesg` says whether memory ran out."
    if failure.signal == "SIGABRT":
        return "Read its log. If a collective timed out or did not match, another rank may be the cause."
    if failure.exit_code == 0:
        return "Find out why it left early. Ranks with different numbers of batches do that."
    if failure.follows_peer:
        return (
            "This rank is a victim. No rank has recorded a failure of its own, so read the other ranks' logs."
        )
    return "Errors that other ranks print after this one follow from it."
