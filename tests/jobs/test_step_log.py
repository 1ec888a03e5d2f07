"""Real jobs that are watched from start to end, and what is said of them."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import eventually
from tests.support.runs import (
    BIN,
    LIGHT,
    PROGRAMS,
    WAIT_S,
    captured,
    on_each,
    run,
    source_line,
    succeeded,
    torchx_prof,
)
from torchx_prof import Job, Profile, load_report, submit

LONG_JOB = PROGRAMS / "long_job.py"
MIB = 2**20


def long_job(*settings, scheduler="local_cwd", **options):
    profile = Profile(**{"steps": "none", "backend": "torch", **options})
    shape = {"nodes": 2} if scheduler == "slurm" else {"ranks_per_node": 2}
    return submit([sys.executable, LONG_JOB, *settings], profile=profile, scheduler=scheduler, **shape)


@pytest.mark.longest
@pytest.mark.parametrize("backend", ["nsys", "torch"])
def test_a_rank_that_turns_slow_is_captured_and_named_with_no_ones_help(cluster, backend):
    options = {"scheduler": "slurm", "backend": backend, "slow_trigger": 2}
    job = long_job("work=0.04", "slow=1:300:0.2", "stop=stop", **options)
    eventually(lambda: all(rank.windows and rank.settled for rank in job.status().ranks), WAIT_S)
    Path("stop").touch()
    succeeded(job)
    report = job.report()
    (window,) = report.windows
    assert window.origin == "triggered" and captured(job.run_dir) == on_each(2, window.steps)
    found = report.findings[0]
    assert (found.kind, found.evidence["from_step"], found.ranks) == ("slowdown", 300, [1])
    assert (
        found.where.source == source_line(LONG_JOB, "the slow line", "augment")
        and found.evidence["window"] == 0
    )
    assert [straggler.rank for straggler in report.stragglers] == [1]
    assert "capturing window 0" in job.logs(0) and found.text in job.report().verdict
    assert load_report(job.run_dir, window=0).findings[0].text == found.text


@pytest.mark.parametrize("seed", range(10))
def test_a_healthy_job_triggers_nothing_and_gets_no_finding(seed):
    pauses = (f"checkpoint={24 + seed}:0.5", f"evaluate={45 - seed}:1.2")
    job = long_job("steps=80", "work=0.15", "jitter=0.1", f"seed={seed}", *pauses, slow_trigger=1.3)
    succeeded(job)
    report = job.report()
    assert report.complete and not list(job.run_dir.glob("attempt-0/watch/window-*"))
    assert [finding.text for finding in report.findings] == []
    assert "no slowdown, spikes or memory growth in 80 steps" in report.verdict
    assert {"checkpoint", "evaluation"} <= {pause.phase for pause in report.history.pauses}


def test_a_pause_and_a_leak_are_named_with_no_window(cluster):
    settings = ("steps=120", "work=0.05", "pause=1:10:0.6", f"leak=0:{2 * MIB}")
    succeeded(job := long_job(*settings, scheduler="slurm", backend="nsys"))
    report = json.loads(torchx_prof("report", job.run_dir, "--json").stdout)
    # A busy host can add spikes of its own, which are shorter.
    spikes, leak = (
        next(f for f in report["findings"] if f["kind"] == k) for k in ("spikes", "memory_growth")
    )
    assert (spikes["ranks"], spikes["evidence"]["every_steps"]) == ([1], 10)
    assert spikes["where"]["source"] == source_line(LONG_JOB, "# the pause", "upload_metrics")
    assert (leak["ranks"], leak["evidence"]["limit_bytes"]) == ([0], 8000 * MIB)
    assert leak["evidence"]["bytes_per_step"] == pytest.approx(2 * MIB, rel=0.1)
    assert (report["windows"], report["history"]["steps"], report["complete"]) == ([], 120, True)
    assert spikes["text"] in job.logs(0) and "Memory growth" in (job.run_dir / "report.html").read_text()
    assert not list(job.run_dir.glob("attempt-0/window-*"))


def test_an_input_stall_is_named_with_no_window(cluster):
    succeeded(job := long_job("steps=50", "work=0.02", "load=1:0.2", scheduler="slurm", backend="nsys"))
    (found,) = (finding for finding in job.report().findings if finding.kind == "input_stall")
    assert (found.ranks, found.where.source) == ([1], source_line(LONG_JOB, 'own("load")', "__iter__"))
    # A sleep is never shorter than asked.
    assert found.lost_ns_per_step >= 200_000_000


def test_losses_are_the_same_watched_or_not_and_an_unwatched_job_leaves_no_log():
    settings = ("steps=40", "work=0.005", "pause=1:10:0.2", "checkpoint=20:0", "evaluate=15:0.02")
    jobs = [long_job(*settings, steps="3:5", watch=watch) for watch in (True, False)]
    digests = {re.search(r"losses (\w+)", succeeded(job) and job.logs(0))[1] for job in jobs}
    assert len(digests) == 1
    assert [(job.run_dir / "attempt-0/watch").exists() for job in jobs] == [True, False]
    assert [job.report().to_json()["history"] is None for job in jobs] == [False, True]
    assert [captured(job.run_dir) for job in jobs] == [on_each(2, [3, 4])] * 2


def test_the_log_survives_a_kill_of_everything_and_follow_shows_the_job_until_then():
    env = {"STEPS": 200, "HOLD": "100:go"}
    job = submit(LIGHT, env=env, profile=Profile(steps="none", backend="torch"), scheduler="local_cwd")
    eventually(lambda: (now := job.status().progress) and now.step == 100 and now.since_last_step_s > 4)
    with run_in_background("status", job.run_dir, "--follow") as follower:
        assert re.fullmatch(
            r"RUNNING, at step 100, .* steps/s .*, last step .* s ago\n", follower.stdout.readline()
        )
        os.kill(int(job.status().ranks[0].process.partition(":")[0]), signal.SIGKILL)
        assert "FAILED" in follower.stdout.read()
    assert follower.returncode == 1
    assert job.report().history.steps == job.status().ranks[0].steps_seen == 100
    assert job.status().ranks[0].status == "complete"


def run_in_background(*words):
    return subprocess.Popen([BIN / "torchx-prof", *words], stdout=subprocess.PIPE, text=True)


def test_a_resumed_job_reports_in_its_own_numbers_under_exec():
    options = ("--first_step", "5000", "--steps", "5003:5005,6000:6001", "--out", "run")
    run("torchx-prof", "exec", *options, "--", *LIGHT)
    (rank,) = Job("run").status().ranks
    assert (rank.first_step, rank.steps_seen, captured("run")) == (5000, 8, {0: [5003, 5004]})
    assert rank.reason == "the window 6000:6001 was never reached: 8 steps were seen, from step 5000 on"
    assert (load_report("run").history.first_step, load_report("run").history.steps) == (5000, 8)
