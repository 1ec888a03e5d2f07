"""Takes a rank's evidence, and prints it. It is a process of its own, since a sick one's /proc may block."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import time
from dataclasses import replace

from torchx_prof import json_lines
from torchx_prof.agent.watch.answers import ThreadFrames
from torchx_prof.frames import Frame, spell_stack
from torchx_prof.host import processes
from torchx_prof.host.children import output_of
from torchx_prof.host.runtime import python_command
from torchx_prof.node.hang.orders import ExaminationOrder
from torchx_prof.node.hang.py_spy import PySpy
from torchx_prof.node.hang.questioning import Questioned, question
from torchx_prof.node.hang.trainers import find_trainers
from torchx_prof.rundir import typed
from torchx_prof.rundir.evidence import Answer, FlightRecord, GpuState, Helper, RankEvidence, Thread

_MOST_HELPERS = 32
_NVML_LIMIT_S = 25.0
_RECORDER = "/torchx_prof/agent/recorder.py"
_LOADER_FETCH = "torch/utils/data/_utils/fetch.py:"


def main(order_text: str) -> int:
    order = ExaminationOrder(**json.loads(order_text))
    json_lines.tell_supervisor(**vars(Answer(order.request, order.rank, examine(order))))
    return 0


def examine(order: ExaminationOrder) -> list[RankEvidence]:
    blank = RankEvidence(order.rank, "ended", order.host, None, time.time_ns(), order.step)
    blank.idle_ms, blank.stands = order.idle_ms, order.stands
    if order.program is None:
        return [replace(blank, remark=order.ending or "the program exited with code 0")]
    parents: dict[int, int | None] = {order.program: None, **processes.parents_below(order.program)}
    tree = [Questioned(pid, parent) for pid, parent in parents.items()]
    question(tree, order.stands)
    trainers = find_trainers(order, tree)
    gpus = _gpus(order.env.get("CUDA_VISIBLE_DEVICES")) if order.stands else []
    spy = PySpy(order.env.get("PATH", ""), wanted=order.stands)
    found = []
    for identity, process in trainers.items():
        found.append(replace(blank, rank=identity.rank, launched_of=identity.world_size, pid=process.pid))
        _add_state(found[-1], process)
        _add_stacks(found[-1], process, spy)
        own = process.answer.devices if process.answer else []
        found[-1].gpus = [replace(gpu, own=bool(own)) for gpu in gpus if gpu.device in own or not own]
    # Last, since py-spy's time may run out.
    for evidence, process in zip(found, trainers.values(), strict=True):
        helpers = [_helper(helper, spy) for helper in _below(process, tree, list(trainers.values()))]
        helpers.sort(key=lambda helper: not (helper.loads or helper.state == "stopped"))
        evidence.helpers = helpers[:_MOST_HELPERS]
    if size := max(identity.world_size for identity in trainers):
        dead = set(order.logged_ranks.values()) - {identity.rank for identity in trainers}
        ended = replace(blank, launched_of=size, remark="its process is gone")
        found += [replace(ended, rank=rank) for rank in dead if rank is not None]
    return found


def _add_state(evidence: RankEvidence, process: Questioned) -> None:
    evidence.state, evidence.busy, evidence.in_kernel = process.state, process.busy, process.letter == "D"
    if (answer := process.answer) is None:
        return
    evidence.step, evidence.raised = answer.step if answer.trains else evidence.step, answer.raised
    if answer.idle_ns is not None:
        evidence.idle_ms = min(evidence.idle_ms, answer.idle_ns // 10**6)
    # CUDA waits by spinning, in any call.
    evidence.may_wait = answer.may_wait or (answer.in_gpu_call and process.busy)
    if answer.rank is not None and not evidence.launched_of:
        evidence.world = evidence.rank - answer.rank
    evidence.record = process.record and _renumbered(process.record, evidence.world)


def _add_stacks(evidence: RankEvidence, process: Questioned, spy: PySpy) -> None:
    frames = process.threads[0].frames if process.threads else []
    # py-spy pauses the process, which one that is at work is spared.
    if not (process.answer and process.busy and not evidence.may_wait):
        seen, native = spy.main_thread(process.pid, may_pause=process.state != "stopped")
        frames = frames or seen
        evidence.native = native if frames[-1:] == seen[-1:] else []
    others = [thread for thread in process.threads[1:] if not _is_ours(thread)]
    if frames and _is_autograd(frames[-1]):
        # On a GPU, the backward pass runs on a thread of torch's.
        frames = [*frames, *next((thread.frames for thread in others if _is_autograd(thread.frames[0])), [])]
    evidence.in_profiler = any(path.endswith(_RECORDER) for path, _, _ in frames)
    evidence.stack, evidence.source = spell_stack(frames, process.folder)
    evidence.threads = [
        Thread(thread.name, spell_stack(thread.frames, process.folder)[0]) for thread in others
    ]


def _is_ours(thread: ThreadFrames) -> bool:
    own = (path for path, _, _ in thread.frames if not path.endswith("/threading.py"))
    return not thread.frames or "/torchx_prof/agent/" in next(own, "")


def _is_autograd(frame: Frame) -> bool:
    return "/torch/autograd/" in frame[0]


def _renumbered(record: FlightRecord, world: int) -> FlightRecord:
    """Each role has a torch.distributed world of its own, which counts from 0."""
    for group in record.groups:
        group.members = [number + (world if at % 3 < 2 else 0) for at, number in enumerate(group.members)]
    for call in record.calls:
        call.peer = None if call.peer is None else call.peer + world
    return record


def _below(root: Questioned, tree: list[Questioned], trainers: list[Questioned]) -> list[Questioned]:
    found = {root.pid: root}
    for process in tree:
        if process.parent in found and process not in trainers:
            found[process.pid] = process
    return list(found.values())[1:]


def _helper(process: Questioned, spy: PySpy) -> Helper:
    if not process.threads and process.is_python:
        process.threads = [ThreadFrames("", spy.main_thread(process.pid, may_pause=False)[0])]
    frames = process.threads[0].frames if process.threads else []
    # A forked process still has its parent's calls beneath its own.
    starts = [
        n for n, (path, _, name) in enumerate(frames) if name == "_bootstrap" and "multiprocessing" in path
    ]
    stack, source = spell_stack(frames[max(starts, default=0) :], process.folder)
    # A worker waits for work in a queue, which is none of the program's lines.
    works = source is not None or any(line.startswith(_LOADER_FETCH) for line in stack)
    return Helper(process.pid, process.state, stack, source, process.is_loader and works, process.busy)


def _gpus(visible: str | None) -> list[GpuState]:
    if not (visible or (visible is None and os.path.exists("/dev/nvidiactl"))):
        return []
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        lines = output_of(python_command("workers.gpu_state", *filter(None, [visible])), _NVML_LIMIT_S)
        return [
            gpu for line in lines.splitlines() if (gpu := typed.or_none(GpuState, json_lines.decode(line)))
        ]
    return []
