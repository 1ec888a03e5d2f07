"""What the supervisor and the agent tell each other.

The supervisor puts an `AgentConfig` in the environment. The agent answers with JSON lines on a FIFO in
the rank's scratch folder, which works on a full disk too. Each line has `event` and `pid`, and:

    imported                             a process that could take on the agent has imported torch
    loaded                               a process has taken on the agent
    progress   steps                     steps finished so far; about once a second outside a window
    opened     window, rank              capture has begun; `rank` is null unless a launcher gave one
    late       window, text              nsys has not started in time; steps get marks once it has
    step       window, step              a step finished inside the window
    closing    window                    the agent begins to end the capture
    closed     window, steps, cut, cuda  `steps` is [first, last + 1] of those that finished; `cut` is null,
                                         or why the window ended early; `cuda`, whether torch has used a GPU.
                                         It follows the window's `file` events. nsys may still be stopping.
    file       window, kind, path        a whole file in scratch: `trace`, `tensors` or `memory`.
                                         `trace` and `memory` also have `rank`, which a launcher may set.
    guard      signals                   signals that only the agent's handler keeps from ending the process
    note       text                      a warning for the rank's status
    fault      text                      profiling is off for this process
    stuck                                nsys has not taken the events, and the agent waits no longer
    finished                             `after=exit`: the last window is closed; the agent awaits RELEASE
    exit       steps, exception          the process ends; `exception` is null, or the uncaught one's type
"""

from __future__ import annotations

from typing import NamedTuple

CONFIG_VARIABLE = "_TORCHX_PROF_AGENT"

# Names in the scratch folder. The supervisor creates them all.
EVENTS = "events"
STOP = "stop"  # holds a reason: close the open window at the next step, and open no other
ABANDON = "abandon"  # nsys is gone, or no longer watched: do not wait for it
RELEASE = "release"  # `after=exit`: every rank's traces are whole


class AgentConfig(NamedTuple):
    scratch: str
    rank: int = 0
    world_size: int = 1
    backend: str = "nsys"  # `nsys`, `torch`, or `none` for a rank that only counts steps
    steps: str = "10:15"  # sorted windows that do not overlap, `all` or `api`
    after: str = "continue"
    # The command is known to start the training processes, so even one that has trained may start more.
    launcher: bool = False
    given_identity: tuple[int, int] | None = None  # RANK and WORLD_SIZE as the command got them
    save_timeout: int = 600
    log_averages: bool = False
    record_shapes: bool = False
    with_stack: bool = False
    profile_memory: bool = False
    with_flops: bool = False
    cpu_activity: bool = True
    gzip: bool = True
    layers: str = ""
    tensor_stats: tuple[str, ...] = ()
    adopt: tuple[str, ...] = ()  # further `module:function` callers whose torch profiler becomes ours
    pythonpath: str | None = None  # the program's own PYTHONPATH, to give back
