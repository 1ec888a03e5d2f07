"""Real recordings, and small made-up jobs whose right answers are known."""

import gzip
import json

from tests.needs import ROOT, unavailable
from torchx_prof.report.api import load_report

RECORDINGS = ROOT / "tests/data/recordings"
MS = 1_000_000
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
NASTY = "</script><img src=x onerror=alert(1)>\x1b[2J\x9b[bold]\u202e\n{{ 7*7 }}"


def shared(path):
    """Inputs that are too large for the repository, or not ours."""
    found = ROOT.parent / "shared" / path
    if not found.exists():
        unavailable(f"../shared/{path}", "a copy of the shared folder beside the checkout")
    return found


class Kineto:
    """Builds a trace as torch.profiler writes it. Times are milliseconds."""

    def __init__(self, rank=None, clock=0, pid=7, **header):
        self.header = {"schemaVersion": 1, **header}
        if rank is not None:
            self.header["distributedInfo"] = {"rank": rank}
        self.events, self.clock, self.pid = [], 1000 + clock, pid

    def add(self, category, name, start, length, tid=None, pid=None, **args):
        place = {"pid": self.pid if pid is None else pid, "tid": tid or self.pid}
        times = {"ts": round((start + self.clock) * 1000, 3), "dur": round(length * 1000, 3)}
        self.events.append({"ph": "X", "cat": category, "name": name, **place, **times, "args": args})
        return self

    def step(self, number, start, length):
        return self.range(f"ProfilerStep#{number}", start, length)

    def range(self, name, start, length, **more):
        return self.add("user_annotation", name, start, length, **more)

    def call(self, name, start, length, **more):
        return self.add("cuda_runtime", name, start, length, **more)

    def kernel(
        self, name, start, length, launch=None, category="kernel", stream=7, device=0, thread=None, **args
    ):
        tie = len(self.events) + 1
        self.call("cudaLaunchKernel", start if launch is None else launch, 0.001, tid=thread, correlation=tie)
        return self.add(category, name, start, length, stream, device, device=device, correlation=tie, **args)

    def all_reduce(self, start, length, group=None, **more):
        stated = {
            "Collective name": "allreduce",
            "Process Group Name": "1",
            "Process Group Ranks": str(group),
        }
        return self.kernel(ALL_REDUCE, start, length, **more, **(stated if group else {}))

    def text(self):
        return json.dumps({**self.header, "traceEvents": self.events}, indent=1)

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        data = self.text().encode()
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
        return path


def data_parallel(
    ranks, steps=5, data=lambda rank, step: 1, compute=lambda rank, step: 60, clock=lambda rank: 0
):
    """Each step loads data, computes, and meets the other ranks in an all-reduce of 2 ms."""
    traces, now = [Kineto(rank, clock(rank)) for rank in range(ranks)], 0
    for step in range(steps):
        times = [(data(rank, step), compute(rank, step)) for rank in range(ranks)]
        length = max(map(sum, times)) + 2
        for trace, (loading, work) in zip(traces, times, strict=True):
            trace.step(step, now, length).range("data", now, loading).range("forward", now + loading, 0.5)
            trace.kernel("matmul", now + loading, work)
            trace.all_reduce(now + loading + work, length - loading - work, launch=now + loading + 0.6)
        now += length
    return traces


def repeated(fill, length=100, steps=4):
    """One rank whose steps are all alike. `fill` gets the trace and the step's start."""
    trace = Kineto(0)
    for step in range(steps):
        fill(trace.step(step, step * length, length), step * length)
    return trace


def write_job(folder, traces):
    for number, trace in enumerate(traces):
        trace.write(folder / f"trace{number}.json")
    return folder


def report_on(folder, *traces, **options):
    return load_report(write_job(folder, traces), **options)


def rows(entry, table):
    return {row.name: row for row in entry.averages[table]}
