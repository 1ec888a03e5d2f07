"""What the supervisor tells the hang watch's workers."""

from __future__ import annotations

from dataclasses import dataclass, field

CANCELLED = "the job hung, and on_hang=cancel ended it"
# All that an examination needs of the program's environment.
VARIABLES = ("PATH", "RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES")


@dataclass
class ExaminationOrder:
    request: int
    rank: int
    idle_ms: int
    step: int | None
    stands: bool  # so the Flight Recorder, py-spy and NVML are worth what they cost
    logged_ranks: dict[str, int | None] = field(default_factory=dict)  # by the process that has an agent
    program: int | None = None  # None once it has ended
    ending: str | None = None
    host: str | None = None
    tasks: int = 1
    launcher: bool = False
    env: dict[str, str] = field(default_factory=dict)


@dataclass
class InquiryOrder:
    idle_s: int
    limit_s: int
    heard: int  # the latest request for stacks that the asker knows of
    earlier: int | None  # the request of this stall's record
    cancels: bool = False
    is_over: bool = False  # steps have gone on, so that record is of a pause
