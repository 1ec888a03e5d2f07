"""Runs the commands, and reads their traces back without the product's own readers."""

import contextlib
import gzip
import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.needs import ROOT, need_nsys
from tests.support.cluster import PATIENCE_S, eventually
from torchx_prof import Job, Profile, submit

BIN = Path(sys.executable).parent
PROGRAMS = ROOT / "tests" / "programs"
TRAIN = str(ROOT / "examples" / "train.py")
# Steps through torchx_prof.step(), and starts in a fraction of the time that torch takes.
LIGHT = [sys.executable, str(PROGRAMS / "light.py")]
WAIT_S = 2 * PATIENCE_S


def run(*command, code=0, timeout=WAIT_S, **options):
    done = subprocess.run(
        list(map(os.fspath, command)), capture_output=True, errors="replace", timeout=timeout, **options
    )
    assert code is None or done.returncode == code, f"{done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def torchx(*words, **options):
    return run(BIN / "torchx", *words, **options)


def torchx_prof(*words, **options):
    return run(BIN / "torchx-prof", *words, **options)


def succeeded(job):
    job = job if isinstance(job, Job) else Job(job)
    status = job.wait(WAIT_S)
    assert (status.state, status.exit_code) == ("SUCCEEDED", 0), f"{status}\n{job.logs(0)}"
    return status


@contextlib.contextmanager
def exported(report):
    with tempfile.TemporaryDirectory() as folder:
        database = os.path.join(folder, "report.sqlite")
        run(need_nsys("2026.1"), "export", "--type=sqlite", f"--output={database}", report)
        with contextlib.closing(sqlite3.connect(database)) as db:
            yield db


def nvtx_names(report):
    """The finished ranges in a report, read back with `nsys export`."""
    with exported(report) as db:
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'NVTX_EVENTS'").fetchall():
            return []
        rows = db.execute(
            "SELECT coalesce(text, value) FROM NVTX_EVENTS LEFT JOIN StringIds ON id = textId "
            'WHERE eventType IN (59, 60) AND "end" < (SELECT duration FROM ANALYSIS_DETAILS)'
        )
        return [name for (name,) in rows]


def steps_in(trace):
    if trace.suffix == ".nsys-rep":
        names = nvtx_names(trace)
    else:
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        names = [event["name"] for event in events if event.get("cat") == "user_annotation"]
    marks = (re.fullmatch(r"(?:step |ProfilerStep#)(\d+)", name or "") for name in names)
    return sorted(int(mark[1]) for mark in marks if mark)


def captured(run_dir, attempt=0, window=0):
    """Each rank's step marks, once for every time that they occur in its traces."""
    found = {}
    for trace in sorted(Path(run_dir, f"attempt-{attempt}", f"window-{window}", "traces").glob("rank*")):
        rank = int(re.match(r"rank(\d+)\.", trace.name)[1])
        found[rank] = sorted(found.get(rank, []) + steps_in(trace))
    return found


def on_each(ranks, steps):
    return {rank: list(steps) for rank in range(ranks)}


def seen_by(folder, rank):
    """The arguments and environment that light.py wrote down."""
    return json.loads(Path(folder, f"seen.{rank}.json").read_text())


def reported_steps(run_dir):
    ranks = Job(run_dir).report().to_json()["ranks"]
    return {rank["rank"]: [step["step"] for step in rank["steps"]] for rank in ranks}


def held(step, *, nodes=2, env=None, command=LIGHT, scheduler="slurm", **options):
    """A job of light.py whose ranks wait in `step` for the file `go`, and leave `trained.R` at the end."""
    env = {"STEPS": 12, "HOLD": f"{step}:go", "TRAINED": "trained", **(env or {})}
    profile = Profile(**{"steps": "3:8", **options})
    job = submit(command, nodes=nodes, env=env, profile=profile, scheduler=scheduler)
    eventually(lambda: count("go.*") == nodes or job.status().ended)
    return job


def delete_in_use(pattern):
    """A running job may add a file while `rm` empties its folder, and `rm` then leaves that folder."""
    eventually(lambda: run("sh", "-c", f"rm -rf {pattern}", code=None).returncode == 0)


def source_line(program, text, function):
    """The program's first line with that text, as a report spells it."""
    lines = program.read_text().splitlines()
    return f"{program.name}:{next(n for n, line in enumerate(lines, 1) if text in line)} in {function}"


def count(pattern):
    return len(list(Path().glob(pattern)))


def ending_in_slurm(job_id):
    """Waits for it, and gives its state and exit code, like `FAILED 3:0`."""
    eventually(lambda: job_id not in run("squeue", "--noheader", "--format=%A").stdout.split())
    shown = run("scontrol", "show", "job", job_id).stdout
    return " ".join(re.findall(r"\b(?:JobState|ExitCode)=(\S+)", shown))


def batch_job(*words, **options):
    """Runs it to a good end, and returns its id. `sbatch --wait` would look only every 32 s."""
    job_id = run("sbatch", "--parsable", *words, **options).stdout.strip()
    assert ending_in_slurm(job_id) == "COMPLETED 0:0"
    return job_id
