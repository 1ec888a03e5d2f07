"""Gathers the ranks' answers to a request for stacks.

Each node overwrites one file with its ranks' answers, and its pulse says when.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from torchx_prof import json_lines
from torchx_prof.rundir import pulse, typed
from torchx_prof.rundir.evidence import Answer, RankEvidence, RankState
from torchx_prof.rundir.folder import Attempt
from torchx_prof.rundir.pulse import NodePulse
from torchx_prof.rundir.stack_request import SUFFIX
from torchx_prof.rundir.status import RankStatus

# A supervisor that has not heard by then is silent. One that has heard may have to wait for its tools.
_HEARING_S, _ANSWERING_S = 15.0, 70.0
_LOOK_S = 0.25


def gather(
    attempt: Attempt,
    request: int,
    sleep: Callable[[float], None] = time.sleep,
    now: Callable[[], float] = time.monotonic,
) -> list[RankEvidence]:
    """Of every watched rank, in order. One that does not answer in time is `silent`."""
    answers: dict[int, Answer] = {}
    nodes: dict[Path, NodePulse] = {}
    served: set[Path] = set()
    began = now()
    while True:
        started, owing = now(), []
        for path in set(pulse.files_in(attempt.watch, pulse.SUFFIX)) - served:
            if (node := pulse.read_pulse(path) or nodes.get(path)) is None:
                continue
            nodes[path] = node
            # Not before: this host would remember for a minute that there is no such file.
            if any(rank.answered >= request and rank.rank not in answers for rank in node.ranks):
                answers |= {each.task: each for each in _answers_beside(path) if each.request >= request}
            owed = [rank for rank in node.ranks if not rank.ended and rank.rank not in answers]
            owing += owed
            served.update([] if owed else [path])
        limit_s = _ANSWERING_S if any(rank.heard >= request for rank in owing) else _HEARING_S
        if not owing or started - began > limit_s:
            return _all_ranks(attempt, request, answers, list(nodes.values()))
        sleep(max(_LOOK_S, now() - started))


def _answers_beside(pulse_path: Path) -> list[Answer]:
    with contextlib.suppress(OSError):
        lines = pulse_path.with_suffix(SUFFIX).read_bytes().splitlines()
        return [answer for line in lines if (answer := typed.or_none(Answer, json_lines.decode(line)))]
    return []


def _all_ranks(
    attempt: Attempt, request: int, answers: dict[int, Answer], nodes: list[NodePulse]
) -> list[RankEvidence]:
    found = [rank for _, answer in sorted(answers.items()) for rank in answer.ranks]
    pulses = {rank.rank: rank for node in nodes for rank in node.ranks}
    tasks = attempt.run.manifest["world_size"]
    for task in sorted(set(range(tasks)) - answers.keys()):
        status, heard_of = attempt.status(task), pulses.get(task)
        # A role that `roles` leaves out is not watched.
        if heard_of or status.status != "not_profiled":
            state, remark = _without_answer(status, heard_of, request)
            step = heard_of.step if heard_of else None
            found.append(RankEvidence(task, state, status.host, step=step, remark=remark))
    return sorted(_numbered(found, tasks), key=lambda rank: rank.rank)


def _without_answer(
    status: RankStatus, heard_of: pulse.RankPulse | None, request: int
) -> tuple[RankState, str]:
    if status.exit_code is not None:
        return "ended", status.ending or "the program exited with code 0"
    if status.state == "waiting":
        return "silent", "its supervisor has not started"
    if heard_of is None or heard_of.ended:
        return "unseen", "it is not watched"
    if heard_of.heard >= request:
        return "unseen", "its examination has failed"
    return "silent", "its supervisor is stopped, dead or cut off from the run folder"


def _numbered(found: list[RankEvidence], tasks: int) -> list[RankEvidence]:
    """Under launchers, a task that shows no training process stands for the ranks that nobody has shown."""
    launched = [rank for rank in found if rank.launched_of]
    if any(rank.launched_of > tasks for rank in launched):
        others = [rank for rank in found if not rank.launched_of]
        lacking = set(range(max(rank.launched_of for rank in launched))) - {rank.rank for rank in launched}
        only = others[0] if len(others) == 1 else RankEvidence(0, "silent")
        state = only.state if only.state == "ended" else "silent"
        found = launched + [RankEvidence(n, state, only.host, remark=only.remark) for n in sorted(lacking)]
    if len({rank.rank for rank in found}) < len(found):
        # Launchers that are worlds of their own state the same ranks. The tasks' order then stands.
        for number, rank in enumerate(found):
            rank.rank, rank.record = number, None
    return found
