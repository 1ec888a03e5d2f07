"""Plays the supervisor's part: starts a program with the agent, collects its events, and reads its traces."""

import collections
import contextlib
import functools
import gzip
import importlib.util
import itertools
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
import time
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from tests.needs import ROOT, unavailable
from tests.support.by_hand import NSYS_STARTS
from torchx_prof import Profile, protocol
from torchx_prof.agent.config import CONFIG_VARIABLE, AgentConfig
from torchx_prof.node.capture.agent_link import AgentLink
from torchx_prof.notation import MEMORY_MARK, OWN_MARKS, SOURCE_MARK
from torchx_prof.nsys.fit import fit, known_flags
from torchx_prof.nsys.importer import import_stream
from torchx_prof.plan.nsys_flags import nsys_flags, spell
from torchx_prof.rundir.tensor_stats import merge_files

DEADLINE_S = 240
ON_ONE_CPU = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}

# Like the product's keeper, it outlives nsys's import. nsys kills the importer once the process that it
# launched has ended, and a late kill spoils both the stream and the report.
_KEEPER = """
: >launched; setsid "$@"; code=$?; unset LD_PRELOAD
while pgrep -f "^[^ ]*QdstrmImporter .*$PWD/" >>importers; do sleep 0.05; done
exit $code
"""

# `work(i)` leaves a range that says which iteration of the program's own loop a step holds.
PRELUDE = """
import os, signal, sys, time
import torch
import torchx_prof

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(inplace=True), torch.nn.Linear(8, 1))

def work(i, net=None):
    with torchx_prof.range(f"work {i}"):
        loss = (net or model)(torch.randn(3, 4)).square().mean()
        loss.backward()
    return loss

def train(steps, before=lambda i: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for i in range(steps):
        before(i)
        optimizer.zero_grad()
        work(i)
        optimizer.step()

def join_process_group(rank=0, size=1, store="store"):
    address = f"file://{os.path.abspath(store)}"
    torch.distributed.init_process_group("gloo", init_method=address, rank=rank, world_size=size)

# FSDP calls these on a CPU too, where they do nothing. An older torch lacks them.
for method in ("record_event", "wait_event"):
    if not hasattr(torch.cpu.Stream, method):
        setattr(torch.cpu.Stream, method, lambda *_: None)

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


class Range(NamedTuple):
    name: str
    start: float
    end: float
    pid: int
    thread: int = 0


class Trace:
    """The finished ranges of one file, from either backend. `own` holds the marks of `phases`."""

    def __init__(self, ranges, ticks_per_ms):
        ranges = sorted(ranges, key=lambda r: r.start)
        self.peaks = [r for r in ranges if r.name.startswith(MEMORY_MARK)]
        self.own = [r for r in ranges if r.name.startswith(OWN_MARKS) and r not in self.peaks]
        self.ranges = [r for r in ranges if not r.name.startswith(OWN_MARKS)]
        self.ticks_per_ms = ticks_per_ms

    def marked(self, prefix, step):
        """The agent's marks of one kind that begin in a step, without the prefix, in milliseconds."""
        mark, scale = dict(self._marks())[step], self.ticks_per_ms
        return [
            r._replace(name=r.name[len(prefix) :], start=float(r.start / scale), end=float(r.end / scale))
            for r in self.own
            if r.name.startswith(prefix) and mark.start <= r.start < mark.end
        ]

    def lines(self, step):
        """The source marks. Under nsys, one that is dated back ends the one before it."""
        marks = self.marked(SOURCE_MARK, step)
        return [a._replace(end=min(a.end, b.start)) for a, b in itertools.pairwise(marks)] + marks[-1:]

    def crossing(self, ranges=None):
        """Pairs of ranges on one thread that overlap though neither holds the other."""
        found, stacks = [], collections.defaultdict(list)
        for inner in sorted(ranges or self.ranges, key=lambda r: (r.start, -r.end)):
            stack = stacks[inner.thread] = [r for r in stacks[inner.thread] if r.end > inner.start]
            found += [(outer.name, inner.name) for outer in stack if outer.end < inner.end]
            stack.append(inner)
        return found

    def named(self, pattern):
        return [r for r in self.ranges if re.fullmatch(pattern, r.name)]

    def _marks(self):
        return [(int(re.split("[ #]", r.name)[1]), r) for r in self.named(r"(step |ProfilerStep#)\d+")]

    @property
    def steps(self):
        return [number for number, _ in self._marks()]

    @property
    def work(self):
        """For each step, the iterations whose work lies inside its mark."""
        done = self.named(r"work \d+")
        return {
            number: [int(r.name[5:]) for r in done if mark.start <= r.start and r.end <= mark.end]
            for number, mark in self._marks()
        }

    def in_steps(self, pattern):
        """Under nsys, a file also holds parts of the steps around its marks."""
        marks = [mark for _, mark in self._marks()]
        return [r for r in self.named(pattern) if any(mark.start <= r.start < mark.end for mark in marks)]

    def by_process(self):
        pids = {r.pid for _, r in self._marks()}
        return [Trace((r for r in self.ranges + self.own if r.pid == pid), self.ticks_per_ms) for pid in pids]


def read_kineto(path):
    with (gzip.open if str(path).endswith(".gz") else open)(path, "rt") as file:
        return json.load(file, parse_float=Decimal)


def _kineto_trace(path):
    events = [e for e in read_kineto(path)["traceEvents"] if e.get("ph") == "X"]
    return Trace((Range(e["name"], e["ts"], e["ts"] + e["dur"], e["pid"], e["tid"]) for e in events), 1000)


def _nsys_trace(nsys, report):
    database = report.with_suffix(".sqlite")
    if not database.exists():
        command = [nsys, "export", "--type=sqlite", f"--output={database}", report]
        subprocess.run(command, check=True, capture_output=True)
    with contextlib.closing(sqlite3.connect(database)) as connection:
        rows = connection.execute(
            "SELECT coalesce(text, value), start - ifnull(int64Value, 0), end, globalTid >> 24 & 0xFFFFFF "
            "FROM NVTX_EVENTS LEFT JOIN StringIds ON textId = id "
            # nsys gives a range that never ended the session's end, or some time after that.
            "WHERE end < (SELECT duration FROM ANALYSIS_DETAILS)"
        )
        return Trace((Range(*row) for row in rows if row[0]), 10**6)


def make_home(folder):
    """What the supervisor puts on PYTHONPATH."""
    folder.mkdir()
    (folder / "torchx_prof").symlink_to(ROOT / "torchx_prof")
    shutil.copy(ROOT / "torchx_prof/agent/sitecustomize.py", folder)
    return folder


@functools.cache
def _known_flags(nsys):
    with tempfile.TemporaryDirectory() as folder:
        return known_flags(nsys, Path(folder))


def _nsys_flags(nsys, steps):
    """The product's. A stand-in for CUDA cannot start a capture, so under `api` nsys records it all."""
    profile = Profile.from_json({"steps": "all" if steps == "api" else steps})
    return fit(nsys_flags(profile, metrics=False), _known_flags(nsys), profile)


class Rank:
    """One program under the agent. `nsys` is the path of the nsys to run it under, if any."""

    def __init__(
        self, folder, source, *, nsys=None, command=None, env=None, home=None, agent=True, **options
    ):
        self.folder, self.nsys, self.events = folder, nsys, []
        self.scratch = folder / "scratch"
        self.scratch.mkdir(parents=True)
        (folder / "train.py").write_text(textwrap.dedent(source))
        self.link, self._listening = AgentLink(self.scratch), True

        env = {**os.environ, **ON_ONE_CPU, "TMPDIR": str(self.scratch), **(env or {})}
        options.setdefault("backend", "nsys" if nsys else "torch")
        config = AgentConfig(str(self.scratch), pythonpath=env.get("PYTHONPATH"), **options)
        if agent:
            paths = [str(home or make_home(folder / "home")), *filter(None, [config.pythonpath])]
            env["PYTHONPATH"] = os.pathsep.join(paths)
            env[CONFIG_VARIABLE] = json.dumps(config._asdict())
        command = command or [sys.executable, "train.py"]
        if nsys:
            self._start_under_nsys(command, env, config.steps)
        else:
            self._start(command, env)

    def _start(self, command, env):
        with open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _start_under_nsys(self, command, env, steps):
        """nsys's daemon dies now and then as it starts, so the supervisor starts it again."""
        flags = _nsys_flags(self.nsys, steps) | {"output": str(self.scratch / "report")}
        launched = self.folder / "launched"
        announce = ["/bin/sh", "-c", _KEEPER, "sh"]
        for _ in range(NSYS_STARTS):
            self._start([self.nsys, "profile", *spell(flags), *announce, *command], env)
            self.wait_until(lambda: self.process.returncode is not None or launched.exists())
            if launched.exists():
                return
        raise AssertionError(self.log)

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def _read_events(self):
        for event in self.link.receive() if self._listening else ():
            self.events.append({"event": type(event).__name__.lower(), **vars(event)})

    def sent(self, event, field=None):
        self._read_events()
        return [e[field] if field else e for e in self.events if e["event"] == event]

    def wait_until(self, ready):
        deadline = time.monotonic() + DEADLINE_S
        while True:
            ended = self.process.poll() is not None
            self._read_events()
            if ready():
                return
            assert not ended and time.monotonic() < deadline, f"{self.events}\n{self.log}"
            time.sleep(0.02)

    def wait(self, code=0, fault=False):
        self.wait_until(lambda: self.process.returncode is not None)
        assert code is None or self.process.returncode == code, f"{self.events}\n{self.log}"
        assert bool(self.sent("fault")) == fault, self.log
        return self

    def release_when_finished(self):
        self.wait_until(lambda: self.sent("finished"))
        self.link.send(protocol.Release())
        return self

    def signal(self, number):
        os.kill(self.sent("loaded", "pid")[-1], number)

    def files(self, kind):
        return [Path(event["path"]) for event in self.sent("file") if event["kind"] == kind]

    def traces(self):
        if self.nsys:
            return [_nsys_trace(self.nsys, path) for path in self._nsys_reports()]
        return [_kineto_trace(path) for path in self.files("trace")]

    def _nsys_reports(self):
        """Like the supervisor, import the streams that nsys left, as it does if the program ends first."""
        found = {path.stem: path for path in self.scratch.glob("report*.nsys-rep")}
        found |= {path.stem: path for path in self.scratch.glob("report*.qdstrm")}
        announced = map(Path, re.findall(r"Generating '(.*\.qdstrm)'", self.log))
        found |= {f"report.{number}": path for number, path in enumerate(announced, 1) if path.exists()}
        return [
            self._imported(path) if path.suffix == ".qdstrm" else path for _, path in sorted(found.items())
        ]

    def _imported(self, stream):
        # Under a new name, since nsys's own importer may have outlived it.
        report = stream.with_name(f"imported.{stream.stem}.nsys-rep")
        assert report.exists() or import_stream(stream, report, Path(self.nsys).parent), self.log
        return report

    def statistics(self):
        return merge_files(self.files("tensors"))

    def stop_listening(self):
        if self._listening:
            self.link.close()
            self._listening = False

    def clean_up(self):
        if self.process.poll() is None:
            ended = self.sent("exit", "pid")
            for pid in set(self.sent("loaded", "pid")) - set(ended):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.stop_listening()


def need(module):
    if importlib.util.find_spec(module) is None:
        unavailable(module, "pip install -r tests/agent/requirements.txt")


def program(*parts):
    return "\n".join([PRELUDE, *map(textwrap.dedent, parts)])


def exactly(*steps):
    """What `Trace.work` is when each of these steps holds its own iteration, once."""
    return {step: [step] for step in steps}
