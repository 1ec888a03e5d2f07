"""What the step log costs: python benchmarks/watching.py [time] [disk] [operations]

`time`: a watched and an unwatched process take turns on one core.
`disk`: a million steps on a made-up clock, through the real logger and the node's real exchange.
`operations`: strace counts the calls of a real job's processes on its run folder, with 1 and with 8 ranks.
"""

from __future__ import annotations

import collections
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agent_step import microseconds

import torchx_prof
from torchx_prof import protocol
from torchx_prof.agent.config import CONFIG_VARIABLE, AgentConfig
from torchx_prof.host.runtime import agent_home
from torchx_prof.node.capture.agent_link import AgentLink
from torchx_prof.node.watch.exchange import NodeExchange
from torchx_prof.rundir import claim
from torchx_prof.rundir.folder import RunDir
from torchx_prof.rundir.held import HeldAttempt, run_key
from torchx_prof.rundir.manifest import new_manifest
from torchx_prof.rundir.pulse import RankPulse

ROOT = Path(__file__).parent.parent
WORKER = """
import itertools, sys, time, torch

class Idle(torch.optim.Optimizer):
    def step(self):
        pass

class Zeros(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.repeat(0)

optimizer = Idle([torch.ones(1)], {})
batches = iter(torch.utils.data.DataLoader(Zeros(), batch_size=None))
layer, x = torch.nn.Linear(64, 64), torch.ones(64, 64)

def timed_step():
    started = time.thread_time_ns()
    optimizer.step()
    return time.thread_time_ns() - started

def work():
    for _ in range(100):
        layer(x)

for line in sys.stdin:
    # This ends the step in which the other process had its turn.
    optimizer.step()
    if line.startswith("cold"):
        print(sum(work() or timed_step() for _ in range(20)) / 20 / 1000, flush=True)
        continue
    if line.startswith("long"):
        time.sleep(1)
        print(timed_step() / 1000, flush=True)
        continue
    call = optimizer.step if line.startswith("step") else batches.__next__
    started = time.process_time_ns()
    for _ in range(500):
        call()
    print((time.process_time_ns() - started) / 500 / 1000, flush=True)
"""
# Each with its label and its number of rounds.
CALLS = {
    "step": ("a step", 400),
    "batch": ("a batch", 400),
    "cold": ("a step after 100 layers", 400),
    "long": ("a step that sends a batch", 30),
}


def measure_time() -> None:
    affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(affinity)})
    with tempfile.TemporaryDirectory() as folder:
        links, workers, logged = [], [], 0
        for watch in (False, True):
            (scratch := Path(folder, str(watch))).mkdir()
            links.append(AgentLink(scratch))
            config = AgentConfig(str(scratch), backend="torch", steps="none", watch=watch)
            env = {
                **os.environ,
                "PYTHONPATH": agent_home(scratch),
                CONFIG_VARIABLE: json.dumps(config._asdict()),
            }
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            workers.append(subprocess.Popen([sys.executable, "-c", WORKER], env=env, **pipes))
        print(f"{'µs':<26}{'unwatched':>10}{'ratio':>7}{'added, mean':>13}{'median':>8}  quartiles")
        for call, (label, rounds) in CALLS.items():
            pairs = []
            for _ in range(rounds):
                pairs.append([microseconds(worker, call) for worker in workers])
                logged += sum(isinstance(e, protocol.Logged) for link in links for e in link.receive())
            without, watched = map(statistics.fmean, zip(*pairs, strict=True))
            low, median, high = statistics.quantiles([b - a for a, b in pairs])
            print(
                f"{label:<26}{without:10.2f}{watched / without:7.2f}{watched - without:13.2f}{median:8.2f}"
                f"  {low:.2f} to {high:.2f}"
            )
        for worker in workers:
            worker.communicate()
    os.sched_setaffinity(0, affinity)
    if not logged:
        sys.exit("the agent logged nothing, so these figures mean nothing")


def measure_disk(step_s: float = 0.25) -> None:
    sys.path.insert(0, str(ROOT))
    from tests.analysis.simulated_log import Part, SimulatedJob, healthy, with_fault
    from tests.support.clock import FakeClock

    parts = healthy(0, step_s, 0.1, checkpoint_every=1000, evaluate_every=5000)
    parts = with_fault(parts, Part(4 * step_s, "train.py:42 in upload"), lambda rank, step: step % 10 == 3)
    parts = with_fault(parts, Part(60, "train.py:7 in stall"), lambda rank, step: step == 123_456)
    with tempfile.TemporaryDirectory() as folder:
        run, clock, lines, largest = RunDir(Path(folder, "run")), FakeClock(), [], 0
        claim.claim(run, new_manifest("id", "a million steps", 1, {"steps": "none"}, {}))
        exchange = NodeExchange(Path(folder), HeldAttempt(run.path, run_key(run), 0), 0, "host", clock)
        job = SimulatedJob(parts, ranks=1)
        job.on_batch = lambda batch: lines.append(batch.to_line())
        for _ in range(10_000):
            clock.now = job.run(100).now_ns / 1e9
            exchange.work(b"".join(lines), RankPulse(0, job.step, job.step))
            lines.clear()
            largest = max(largest, sum(file.stat().st_size for file in run.attempt(0).watch.iterdir()))
        exchange.work(b"", RankPulse(0, job.step, job.step, ended=True), last=True)
        left = sum(file.stat().st_size for file in run.attempt(0).watch.iterdir())
        report = torchx_prof.load_report(run.path)
        copies = _report_on_copies(run, 512)
    print(f"{report.history.steps:,} steps: {left / 1e6:.2f} MB at the end, {largest / 1e6:.2f} MB at most")
    print("\n".join(finding.text for finding in report.findings))
    print(copies)


def _report_on_copies(run: RunDir, ranks: int) -> str:
    (log,) = run.attempt(0).watch.glob("*.jsonl")
    lines = log.read_bytes()
    for rank in range(1, ranks):
        log.with_name(f"rank{rank}.steps.jsonl").write_bytes(
            lines.replace(b'{"rank":0,', b'{"rank":%d,' % rank)
        )
    began = time.monotonic()
    command = [sys.executable, "-m", "torchx_prof", "report", str(run.path)]
    usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)[2]
    return (
        f"the report on {ranks} such ranks: {time.monotonic() - began:.1f} s, {usage.ru_maxrss / 1e3:.0f} MB"
    )


def measure_operations(seconds: int = 60) -> None:
    for ranks in (1, 8):
        with tempfile.TemporaryDirectory() as folder:
            out, stop, trace = (Path(folder, name) for name in ("run", "stop", "calls"))
            env = {**os.environ, "STEPS": str(10**9), "STEP_S": "0.05", "STOP": str(stop)}
            words = ["exec", "--steps=none", "--backend=torch", f"--out={out}", "--", sys.executable]
            launcher = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--standalone",
                f"--nproc_per_node={ranks}",
            ]
            command = [*launcher, "-m", "torchx_prof", *words, str(ROOT / "tests/programs/light.py")]
            tracing = [
                "strace",
                "-f",
                "--seccomp-bpf",
                "-qq",
                "-y",
                "-ttt",
                "-e",
                "trace=%file,%desc",
                "-o",
                trace,
            ]
            with subprocess.Popen(
                [*tracing, *command], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            ):
                while not (out / "job.json").exists() or not _all_train(torchx_prof.Job(out), ranks):
                    time.sleep(1)
                time.sleep(5)
                began = time.time()
                time.sleep(seconds)
                stop.touch()
            calls: collections.Counter[str] = collections.Counter()
            for line in trace.read_text(errors="replace").splitlines():
                call = re.match(r"\d+ +([\d.]+) (\w+)\(", line)
                on_run = f"{out}/" in line or re.search(r'"/proc/\w+/fd/\d+/', line)
                if call and on_run and began <= float(call[1]) < began + seconds:
                    calls[call[2]] += 1
        reaching = calls.total() - calls["close"] - calls["lseek"]
        print(
            f"{ranks} ranks: {reaching / seconds:.2f} a second, without close and lseek; all: {dict(calls)}"
        )


def _all_train(job: torchx_prof.Job, ranks: int) -> bool:
    return sum(rank.steps_seen > 0 for rank in job.status().ranks) == ranks


if __name__ == "__main__":
    for name in sys.argv[1:] or ("time", "disk", "operations"):
        {"time": measure_time, "disk": measure_disk, "operations": measure_operations}[name]()
