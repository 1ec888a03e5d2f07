"""Takes a rank's evidence: finds its training processes among the program's, and describes each."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torchx_prof import json_lines
from torchx_prof.agent.watch.answers import ThreadFrames
from torchx_prof.frames import Frame, spell_stack
from torchx_prof.host import processes
from torchx_prof.host.children import output_of
from torchx_prof.host.runtime import python_command
from torchx_prof.node.hang import py_spy
from torchx_prof.node.hang.questioning import Questioned, question
from torchx_prof.node.task import Task
from torchx_prof.rundir import typed
from torchx_prof.rundir.evidence import FlightRecord, GpuState, Helper, RankEvidence, Thread
from torchx_prof.rundir.status import RankStatus

_MOST_HELPERS = 32
_NVML_LIMIT_S = 25.0
_RECORDER = "/torchx_prof/agent/recorder.py"
_LOADER_FETCH = "torch/utils/data/_utils/fetch.py:"


class Stall(NamedTuple):
    idle_s: float
    step: int | None
    stands: bool  # so the Flight Recorder, py-spy and NVML are worth what they cost
    logged_ranks: dict[int, int | None]  # by process
    program_runs: bool


@dataclass(frozen=True)
class _Identity:
    rank: int
    launched: bool = False
    world_size: int = field(default=0, compare=False)  # of a launched one


def examine(task: Task, program: int | None, status: RankStatus, stall: Stall) -> list[RankEvidence]:
    blank = RankEvidence(task.rank, "ended", status.host, program, time.time_ns(), stall.step)
    blank.idle_ms, blank.stands = int(stall.idle_s * 1000), stall.stands
    if not program or not stall.program_runs:
        return [replace(blank, remark=status.ending or "the program exited with code 0")]
    parents: dict[int, int | None] = {program: None, **processes.parents_below(program)}
    tree = {pid: Questioned(pid, parent) for pid, parent in parents.items()}
    question(tree.values(), stall.stands)
    trainers = _trainers(task, tree, stall.logged_ranks)
    gpus = _gpus(task) if stall.stands else []
    spy = py_spy.find(task.env) if stall.stands else None
    found = []
    for identity, process in trainers.items():
        others = {other.pid for other in trainers.values()} - {process.pid}
        evidence = replace(blank, rank=identity.rank, launched_of=identity.world_size, pid=process.pid)
        _describe(evidence, process, spy)
        evidence.helpers = [_helper(helper, spy) for helper in _below(process, tree, others)][:_MOST_HELPERS]
        own = process.answer.devices if process.answer else []
        evidence.gpus = [replace(gpu, own=bool(own)) for gpu in gpus if gpu.device in own or not own]
        found.append(evidence)
    if size := max(identity.world_size for identity in trainers):
        dead = set(stall.logged_ranks.values()) - {identity.rank for identity in trainers}
        ended = replace(blank, launched_of=size, pid=None, remark="its process is gone")
        found += [replace(ended, rank=rank) for rank in dead if rank is not None]
    return found


def _trainers(
    task: Task, tree: dict[int, Questioned], logged: dict[int, int | None]
) -> dict[_Identity, Questioned]:
    """One process, or one for each rank that a launcher has started."""

    def fitness(process: Questioned) -> tuple[bool, ...]:
        trains = process.pid in logged or bool(process.answer and process.answer.trains)
        is_python = bool(process.threads) or "python" in processes.name_of(process.pid)
        return (
            trains,
            is_python and not (process.threads and _is_loader(process.threads[0].frames)),
            is_python,
        )

    chosen: dict[_Identity, Questioned] = {}
    for process in tree.values():
        identity = _identity(task, process, logged.get(process.pid))
        if identity not in chosen or fitness(process) > fitness(chosen[identity]):
            chosen[identity] = process
    launched = {identity: process for identity, process in chosen.items() if identity.launched}
    return launched or chosen


def _identity(task: Task, process: Questioned, logged: int | None) -> _Identity:
    if (answer := process.answer) is not None:
        launched = answer.launched and answer.rank is not None
        return _Identity(answer.rank or 0, True, answer.world_size or 1) if launched else _Identity(task.rank)
    pairs = (entry.partition("=") for entry in processes.proc_text(process.pid, "environ").split("\0"))
    env = {
        name: int(value) for name, _, value in pairs if name in ("RANK", "WORLD_SIZE") and value.isdecimal()
    }
    if len(env) == 2 and any(str(number) != task.env.get(name) for name, number in env.items()):
        return _Identity(env["RANK"], True, env["WORLD_SIZE"])
    # `spawn` numbers its processes without the environment. Their peers tell the world's size.
    spawned = logged is not None and (task.launcher or logged != task.rank)
    return _Identity(logged or 0, True, (logged or 0) + 1) if spawned else _Identity(task.rank)


def _is_loader(frames: list[Frame]) -> bool:
    return any(function == "_worker_loop" and "/torch/" in path for path, _, function in frames)


def _below(root: Questioned, tree: dict[int, Questioned], others: set[int]) -> list[Questioned]:
    found = {root.pid: root}
    for process in tree.values():
        if process.parent in found and process.pid not in others:
            found[process.pid] = process
    return list(found.values())[1:]


def _describe(evidence: RankEvidence, process: Questioned, spy: str | None) -> None:
    answer, threads, folder = process.answer, process.threads, processes.proc_link(process.pid, "cwd")
    evidence.state, evidence.busy, evidence.in_kernel = process.state, process.busy, process.letter == "D"
    if answer is not None:
        evidence.step, evidence.raised = answer.step if answer.trains else evidence.step, answer.raised
        if answer.idle_ns is not None:
            evidence.idle_ms = min(evidence.idle_ms, answer.idle_ns // 10**6)
        # CUDA waits by spinning, in any call.
        evidence.may_wait = answer.may_wait or (answer.in_gpu_call and process.busy)
        if answer.rank is not None and not evidence.launched_of:
            evidence.world = evidence.rank - answer.rank
        evidence.record = process.record and _renumbered(process.record, evidence.world)
    # py-spy pauses the process, which one that is at work is spared.
    if spy and not (answer and process.busy and not evidence.may_wait):
        main, native = py_spy.main_thread(spy, process.pid, process.state == "stopped")
        threads = threads or ([main] if main else [])
        same_place = main and main.frames[-1:] and threads[0].frames[-1:] == main.frames[-1:]
        evidence.native = native if same_place else []
    if not threads:
        return
    frames, others = threads[0].frames, [thread for thread in threads[1:] if not _is_ours(thread)]
    if frames and "/torch/autograd/" in frames[-1][0] and (inner := next(filter(_is_backward, others), None)):
        # On a GPU, the backward pass runs on a thread of torch's.
        frames = [*frames, *inner.frames]
    evidence.in_profiler = any(path.endswith(_RECORDER) for path, _, _ in frames)
    evidence.stack, evidence.source = spell_stack(frames, folder)
    evidence.threads = [Thread(thread.name, spell_stack(thread.frames, folder)[0]) for thread in others]


def _is_ours(thread: ThreadFrames) -> bool:
    return not thread.frames or "/torchx_prof/agent/" in thread.frames[0][0]


def _is_backward(thread: ThreadFrames) -> bool:
    return "/torch/autograd/" in thread.frames[0][0]


def _renumbered(record: FlightRecord, world: int) -> FlightRecord:
    """Each role has a torch.distributed world of its own, which counts from 0."""
    for group in record.groups if world else ():
        group.members = [number + (world if at % 3 < 2 else 0) for at, number in enumerate(group.members)]
    for call in record.calls:
        call.peer = None if call.peer is None else call.peer + world
    return record


def _helper(process: Questioned, spy: str | None) -> Helper:
    main = process.threads[0] if process.threads else None
    if main is None and spy and "python" in processes.name_of(process.pid):
        main = py_spy.main_thread(spy, process.pid, stopped=True)[0]
    frames = main.frames if main else []
    # A forked process still has its parent's calls beneath its own.
    own = max(
        (n for n, frame in enumerate(frames) if frame[2] == "_bootstrap" and "multiprocessing" in frame[0]),
        default=0,
    )
    folder = processes.proc_link(process.pid, "cwd")
    stack, source = spell_stack(frames[own:], folder)
    # It waits for work in a queue, which is none of the program's lines.
    loads = _is_loader(frames) and (
        source is not None or any(line.startswith(_LOADER_FETCH) for line in stack)
    )
    return Helper(process.pid, process.state, stack, source, loads)


def _gpus(task: Task) -> list[GpuState]:
    visible = task.env.get("CUDA_VISIBLE_DEVICES")
    if not (visible or (visible is None and os.path.exists("/dev/nvidiactl"))):
        return []
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        output = output_of(python_command("workers.gpu_state", *filter(None, [visible])), _NVML_LIMIT_S)
        return [
            gpu for line in output.splitlines() if (gpu := typed.or_none(GpuState, json_lines.decode(line)))
        ]
    return []
