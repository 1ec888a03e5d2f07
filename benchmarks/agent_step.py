"""What the agent adds to a step outside a window: python benchmarks/agent_step.py

Two processes, one bare and one with the agent, take turns at short batches on the same core, so that a
busy machine slows both alike. The optimizer does nothing, which leaves only the cost of calling it.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torchx_prof
from torchx_prof import protocol
from torchx_prof.agent.config import CONFIG_VARIABLE, AgentConfig

ROUNDS = 200

WORKER = """
import sys, time, torch, torchx_prof

class Idle(torch.optim.Optimizer):
    def step(self):
        pass

layer, x = torch.nn.Identity(), torch.ones(1)
model = torch.nn.Sequential(layer)
optimizer = Idle([x], {})

def in_range():
    with torchx_prof.range("region"):
        pass

calls = {"optimizer.step()": optimizer.step, "a layer's forward": lambda: layer(x),
         "torchx_prof.range()": in_range, "torchx_prof.step()": torchx_prof.step}
for line in sys.stdin:
    call = calls[line.strip()]
    started = time.thread_time_ns()
    for _ in range(500):
        call()
    print((time.thread_time_ns() - started) / 500 / 1000, flush=True)
"""
# `torchx_prof.step()` comes last, because it ends the counting of optimizer updates.
CALLS = ("optimizer.step()", "a layer's forward", "torchx_prof.range()", "torchx_prof.step()")


@contextlib.contextmanager
def agent_environment() -> Iterator[dict[str, str]]:
    """As the supervisor sets it, with a window that is never reached. watching.py measures the step log."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(Path(torchx_prof.__file__).parent / "agent/sitecustomize.py", scratch)
        fifo = Path(scratch, protocol.EVENTS)
        os.mkfifo(fifo)
        Path(scratch, protocol.ORDERS).mkdir()
        config = AgentConfig(scratch, backend="torch", steps=f"{10**9}:{10**9 + 1}", layers=".", watch=False)
        with open(os.open(fifo, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as events:
            yield {
                **os.environ,
                "PYTHONPATH": scratch,
                CONFIG_VARIABLE: json.dumps(config._asdict()),
            }
            last = json.loads((events.read(2**16) or b"{}").splitlines()[-1])
    if not last.get("steps"):
        sys.exit("the agent counted no steps, so these figures mean nothing")


def start_worker(env: dict[str, str] | None) -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", WORKER], env=env, stdin=pipe, stdout=pipe, text=True)


def microseconds(worker: subprocess.Popen[str], call: str) -> float:
    assert worker.stdin and worker.stdout
    print(call, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(f"{'µs a call':<22}{'bare':>7}{'agent':>7}{'ratio':>7}{'added':>7}  quartiles of added")
    with agent_environment() as env, start_worker(None) as bare, start_worker(env) as profiled:
        for call in CALLS:
            pairs = [(microseconds(bare, call), microseconds(profiled, call)) for _ in range(ROUNDS)]
            without, with_agent = map(statistics.median, zip(*pairs, strict=True))
            low, added, high = statistics.quantiles([b - a for a, b in pairs])
            figures = "".join(
                f"{figure:7.2f}" for figure in (without, with_agent, with_agent / without, added)
            )
            print(f"{call:<22}{figures}  {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
