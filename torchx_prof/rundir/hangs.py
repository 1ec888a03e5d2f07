"""`hangs/`: a verdict for each time that the steps stopped, and the evidence of the one that lasts."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path

from torchx_prof import json_lines
from torchx_prof.rundir import outcome, pulse, typed
from torchx_prof.rundir.atomic import read_json, replacing, write_json
from torchx_prof.rundir.evidence import GpuState, Helper, RankEvidence, RankState, Thread
from torchx_prof.rundir.folder import Attempt
from torchx_prof.rundir.pulse import NodePulse


@dataclass
class StackGroup:
    """Ranks with equal stacks. The fields from `native` on are those of the first."""

    ranks: list[int]
    stack: list[str]
    state: RankState = "running"
    hosts: list[str] = field(default_factory=list)
    waits_in: str | None = None
    remark: str | None = None
    native: list[str] = field(default_factory=list)
    threads: list[Thread] = field(default_factory=list)
    helpers: list[Helper] = field(default_factory=list)
    gpus: list[GpuState] = field(default_factory=list)


@dataclass
class Hang:
    step: int | None
    ranks: list[int]  # the cause, and not those that wait
    text: str
    groups: list[StackGroup]
    hosts: list[str] = field(default_factory=list)
    kind: str = "unknown"
    source: str | None = None
    collective: str | None = None  # in which the others wait
    cause: str = ""  # `text` after its colon
    advice: str = ""


@dataclass
class HangRecord:
    request: int  # for the stacks that it rests on
    time_ns: int
    idle_s: int
    hang: Hang
    # False while the evidence is only a precaution, taken because a collective is about to time out.
    announced: bool = True
    lasted_s: int | None = None  # once steps have gone on


def _paths(attempt: Attempt, request: int) -> tuple[Path, Path]:
    return attempt.hangs / f"{request}.json", attempt.hangs / f"{request}.evidence.jsonl"


def save(attempt: Attempt, record: HangRecord, evidence: list[RankEvidence]) -> None:
    verdict, ranks = _paths(attempt, record.request)
    with replacing(ranks) as draft, draft.open("wb") as file:
        file.writelines(json_lines.encode(**vars(rank)) for rank in evidence)
    write_json(verdict, asdict(record))


def remove(attempt: Attempt, request: int) -> None:
    for path in _paths(attempt, request):
        path.unlink(missing_ok=True)


def mark_as_pause(attempt: Attempt, request: int, lasted_s: int) -> bool:
    """False where it was never called a hang. Every checkpoint may be a pause, so only the verdict stays."""
    verdict, ranks = _paths(attempt, request)
    if (record := _read(verdict)) is None or not record.announced:
        remove(attempt, request)
        return False
    record.lasted_s, record.hang.groups = lasted_s, []
    write_json(verdict, asdict(record))
    ranks.unlink(missing_ok=True)
    return True


def read_records(attempt: Attempt) -> list[HangRecord]:
    found = filter(None, map(_read, pulse.files_in(attempt.hangs, ".json")))
    return sorted(found, key=lambda record: record.request)


def lasting(attempt: Attempt, nodes: list[NodePulse] | None = None) -> HangRecord | None:
    """The one after which no rank has stepped, unless the job has ended well. `nodes` saves reading them."""
    latest = next(reversed(read_records(attempt)), None)
    if latest is None or latest.lasted_s is not None:
        return None
    ranks = [
        rank for node in (pulse.read_pulses(attempt.watch) if nodes is None else nodes) for rank in node.ranks
    ]
    # Not by `end.json`, which is written after the closing report. A cancelled program may exit with 0 too.
    finished = all(rank.ended for rank in ranks) and not outcome.first_failure(attempt)
    if any(rank.resumed >= latest.request for rank in ranks) or (finished and not attempt.status(0).ending):
        return None
    return latest


def _read(path: Path) -> HangRecord | None:
    return typed.or_none(HangRecord, read_json(path))
