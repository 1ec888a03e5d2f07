"""What the responder says of this process: its stacks and its Flight Recorder, and no variable."""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import sys
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torchx_prof import json_lines
from torchx_prof.agent import gpu, process_groups
from torchx_prof.agent.config import AgentConfig, launched_as
from torchx_prof.agent.source_lines import current_frames, frame_of, stack_of
from torchx_prof.agent.watch.waiting import StackReader
from torchx_prof.rundir.evidence import FlightRecord
from torchx_prof.traces.flight_recorder import reduce_dumps

if TYPE_CHECKING:
    from torchx_prof.agent.agent import Agent

_MOST_THREADS = 64
_SECOND_LOOK_S = 0.02


@dataclass
class ThreadFrames:
    name: str
    frames: list[Any]  # each a Frame, the outermost first


@dataclass
class StacksAnswer:
    threads: list[ThreadFrames]  # the training thread first
    may_wait: bool = False
    in_gpu_call: bool = False  # in one native call, of a process that uses a GPU
    trains: bool = False
    step: int | None = None
    idle_ns: int | None = None
    # Of torch.distributed, or of the environment until that is set up.
    rank: int | None = None
    world_size: int | None = None
    launched: bool = False
    devices: list[int] = field(default_factory=list)
    raised: str | None = None


@dataclass
class RecordAnswer:
    record: FlightRecord | None


def stacks(config: AgentConfig, agent: Agent | None, main_thread: int) -> bytes:
    training = (agent and agent.training_thread) or main_thread
    names = {
        key: thread.name for key, thread in dict(getattr(sys.modules.get("threading"), "_active", {})).items()
    }
    frames = current_frames()
    try:
        del frames[_thread.get_ident()]
        order = sorted(frames, key=lambda key: (key != training, key != main_thread))[:_MOST_THREADS]
        answer = StacksAnswer([ThreadFrames(names.get(key, ""), stack_of(frames[key])) for key in order])
    finally:
        frames.clear()
    # torch may be half imported, and then the stacks are all that can be told.
    with contextlib.suppress(Exception):
        _judge_wait(answer, order[0])
        _describe_process(answer, config, agent)
    return json_lines.encode(**vars(answer))


def flight_record() -> bytes:
    record = None
    with contextlib.suppress(Exception):
        native = sys.modules["torch"]._C._distributed_c10d
        names = ("_dump_nccl_trace_json", "_dump_fr_trace_json")
        dumps = [json.loads(getattr(native, name)()) for name in names if hasattr(native, name)]
        if dumps := [dump for dump in dumps if dump.get("entries")]:
            record = reduce_dumps(
                dumps, sys.modules["torch.distributed"].get_rank(), process_groups.members()
            )
    return json_lines.encode(record=record)


def _judge_wait(answer: StacksAnswer, thread: int) -> None:
    places = []
    for pause_s in (_SECOND_LOOK_S, 0):
        if (frame := frame_of(thread)) is None:
            return
        answer.may_wait = StackReader().may_wait(frame, gpu.in_use())
        places.append((frame.f_code, frame.f_lasti))
        # The frame would keep the program's tensors alive.
        del frame
        time.sleep(pause_s)
    answer.in_gpu_call = gpu.in_use() and places[0] == places[1]


def _describe_process(answer: StacksAnswer, config: AgentConfig, agent: Agent | None) -> None:
    if agent is not None:
        answer.trains, answer.idle_ns = True, agent.idle_ns
        answer.step = agent.counter.step if agent.counter.step > agent.counter.first else None
    if (uncaught := getattr(sys, "last_value", None)) is not None:
        answer.raised = type(uncaught).__name__
    answer.launched = launched_as(config, answer.trains) is not None
    if "RANK" in os.environ or process_groups.joined():
        answer.rank, answer.world_size = launched_as(config._replace(launcher=True)) or (None, None)
    if gpu.in_use():
        answer.devices = gpu.used_devices()
