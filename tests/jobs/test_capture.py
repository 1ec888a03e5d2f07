"""Windows that are asked for while a job runs."""

import concurrent.futures
import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.needs import unavailable
from tests.support.cluster import eventually
from tests.support.runs import LIGHT, PROGRAMS, WAIT_S, captured, on_each, run, succeeded, torchx_prof
from torchx_prof import Job, Profile, RunFailed, submit

LONG_JOB = [sys.executable, PROGRAMS / "long_job.py", "stop=stop"]
UNTIL_STOP = {"STEPS": 10**6, "STEP_S": 0.05, "STOP": "stop"}


def training(job):
    """Returns once it has a rate, and every rank is past its first steps."""

    def is_training():
        status = job.status()
        assert not status.ended, job.logs(0)
        return status.progress and all(
            rank.steps_seen > 10 for rank in status.ranks if rank.status != "missing"
        )

    eventually(is_training)
    return job


def stop(job):
    Path("stop").touch()
    return succeeded(job)


@pytest.mark.longest
@pytest.mark.parametrize("backend", ["nsys", "torch"])
def test_a_job_without_a_planned_window_is_captured_three_times(cluster, backend):
    profile = Profile(steps="none", backend=backend)
    job = training(submit([*LONG_JOB, "work=0.1"], nodes=2, ranks_per_node=2, profile=profile))
    assert " steps/s (" in torchx_prof("status", job.run_dir).stdout.splitlines()[1]

    reports = [job.capture().to_json()]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        words = ("capture", job.run_dir, "--count", "3", "--json")
        both = [pool.submit(torchx_prof, *words, code=None) for _ in range(2)]
        taken, refused = sorted((future.result() for future in both), key=lambda done: done.returncode)
    assert (taken.returncode, refused.returncode) == (0, 1)
    assert "another capture" in refused.stderr and "window 1: " in taken.stderr
    reports.append(json.loads(taken.stdout))
    asked = json.loads(torchx_prof("capture", job.run_dir, "--no-wait", "--count", "2", "--json").stdout)
    eventually(lambda: all(rank.settled and len(rank.windows) == 3 for rank in job.status().ranks))
    reports.append(json.loads(torchx_prof("report", job.run_dir, "--window", "2", "--json").stdout))

    assert [rank.status for rank in stop(job).ranks] == ["complete"] * 4
    for index, (report, count) in enumerate(zip(reports, (5, 3, 2), strict=True)):
        (window,) = report["windows"]
        steps = range(window["steps"][0], window["steps"][0] + count)
        assert (window["index"], window["origin"], report["complete"]) == (index, "requested", True)
        assert captured(job.run_dir, window=index) == on_each(4, steps)
    assert asked["steps"] == list(steps)
    assert len(list(job.run_dir.glob("attempt-0/watch/*.steps.jsonl"))) == 2
    assert "has ended (SUCCEEDED" in torchx_prof("capture", job.run_dir, code=1).stderr


def test_a_pending_job_and_a_requeued_one_with_a_planned_window_and_an_unprofiled_rank(cluster):
    profile = Profile(steps="3:5", ranks="1", sbatch_args="--hold")
    job = submit(LIGHT, nodes=2, env=UNTIL_STOP, profile=profile)
    with pytest.raises(RunFailed, match="is pending"):
        job.capture()
    run("scontrol", "release", job.id)
    training(job).request_capture(10_000)
    run("scontrol", "requeuehold", job.id)
    eventually(lambda: job.status().state == "PENDING")
    with pytest.raises(RunFailed, match="was requeued and waits"):
        job.capture()
    run("scontrol", "update", f"job={job.id}", "starttime=now")
    run("scontrol", "release", job.id)
    eventually(lambda: job.status().attempt == 1)
    (window,) = training(job).capture(2).windows
    status = stop(job)
    assert [rank.status for rank in status.ranks] == ["not_profiled", "complete"]
    assert [captured(job.run_dir, 1, index) for index in (0, 1)] == [{1: [3, 4]}, {1: window.steps}]
    assert sorted(job.report().loaded.history.ranks) == [0, 1]


def test_torchruns_ranks_under_one_nsys_are_captured(as_a_user):
    command = ["bash", "-c", 'torchrun --standalone --nproc_per_node=2 "$@"', "bash", *LIGHT[1:]]
    job = submit(command, env=UNTIL_STOP, profile=Profile(steps="none"), scheduler="local_cwd")
    report = training(job).capture(3)
    stop(job)
    assert report.complete and sorted(report.loaded.history.ranks) == [0, 1]
    assert [[step.step for step in rank.steps] for rank in report.ranks] == [report.windows[0].steps] * 2


def test_an_nsys_that_writes_only_at_the_end_says_so_at_the_request(old_nsys):
    def launch(steps):
        profile = Profile(steps=steps, nsys=old_nsys, out=f"run-{steps[0]}")
        return submit(LIGHT, env=UNTIL_STOP, profile=profile, scheduler="local_cwd")

    unplanned, planned = launch("none"), launch("3:5")
    done = torchx_prof("capture", training(unplanned).run_dir, "--count", "2", "--json")
    assert "cannot write a report before the job ends" in done.stderr
    with pytest.raises(RunFailed, match="cannot write the report of a further window before the job ends"):
        training(planned).capture()
    # The planned window is not held back for the sake of captures.
    eventually(lambda: planned.status().ranks[0].status == "complete")
    steps = json.loads(done.stdout)["steps"]
    eventually(lambda: unplanned.status().progress.step > steps[-1] + 1)
    stop(planned)
    assert stop(unplanned).ranks[0].status == "complete" and captured(unplanned.run_dir) == {0: steps}


@contextlib.contextmanager
def caching_mount(shared, name):
    """One host's view of `shared`, in which the kernel keeps names, absent names and sizes for a minute."""
    if not shutil.which("bindfs"):
        unavailable("bindfs", "sudo apt-get install bindfs")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("this machine lets nobody mount through FUSE")
    (view := Path(name).absolute()).mkdir()
    timeouts = "entry_timeout=60,negative_timeout=60,attr_timeout=60"
    with subprocess.Popen(["bindfs", "-f", "--no-allow-other", "-o", timeouts, shared, view]) as server:
        try:
            eventually(lambda: str(view) in Path("/proc/mounts").read_text() or server.poll() is not None)
            if server.poll() is not None:
                pytest.skip("this machine refuses the FUSE mount")
            yield view
        finally:
            server.terminate()


@pytest.mark.longest
def test_a_capture_holds_on_a_file_system_that_caches_for_a_minute(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    with caching_mount(shared, "node") as on_node, caching_mount(shared, "login") as on_login:
        profile = Profile(steps="none", out=on_node / "run")
        training(submit(LIGHT, ranks_per_node=2, env=UNTIL_STOP, profile=profile, scheduler="local_cwd"))
        job = Job(on_login / "run")
        first = job.status().progress.step
        asked = job.request_capture(2)
        eventually(lambda: job.status().progress.step > max(first, asked.steps.stop), seconds=50)
        report = job.capture(3)
        Path("stop").touch()
        assert Job(shared / "run").wait(WAIT_S).state == "SUCCEEDED"
    assert report.complete and captured(shared / "run", window=1) == on_each(2, report.windows[0].steps)
    assert captured(shared / "run") == on_each(2, asked.steps)
