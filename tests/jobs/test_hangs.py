"""Real jobs that hang or die. To spare start-ups, one job meets several faults in turn."""

import json
import os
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
    held,
    on_each,
    run,
    source_line,
    succeeded,
    torchx_prof,
)
from torchx_prof import Job, Profile, submit

HANGING = PROGRAMS / "hanging.py"
ASLEEP = source_line(HANGING, "# asleep", "sleep_for_ever")
# Each fault's kind of cause, and its line.
CAUSES = {
    "absent": ("absent", ASLEEP),
    "sleep": ("absent", ASLEEP),
    "gil": ("gil", source_line(HANGING, "# holding", "hold_the_gil")),
    "loader": ("loader", source_line(HANGING, "# loading", "__getitem__")),
    "stop": ("stopped", None),
    "skip": ("mismatch", source_line(HANGING, "# the barrier", "<module>")),
}


def hanging(*faults, nodes=2, ranks=2, env=None, scheduler="slurm", launcher=(sys.executable,), **options):
    os.mkfifo("release")
    profile = Profile(**{"steps": "2:4", "hang_timeout": 3, **options})
    return submit(
        [*launcher, HANGING, *faults],
        nodes=nodes,
        ranks_per_node=ranks,
        env=env,
        profile=profile,
        scheduler=scheduler,
    )


def verdict_on(job, fault):
    """Waits for it. A job that ends first fails the test with its log."""
    name, rank, step = fault.split(":")
    eventually(lambda: Path(f"{name}.planted").exists() or job.status().ended)

    def is_there():
        status = job.status()
        assert status.hung or not status.ended, f"{status}\n{job.logs(int(rank))}"
        return status.hung and status.hang.step == (None if step == "-1" else int(step))

    eventually(is_there)
    return job.status().hang


def assert_names(job, hang, fault):
    name, rank, _ = fault.split(":")
    host = job.status().ranks[int(rank)].host
    assert (hang.ranks, hang.hosts, hang.kind, hang.source) == ([int(rank)], [host], *CAUSES[name]), hang.text
    assert f"rank {rank} on {host} " in hang.text and (hang.source or "is stopped") in hang.text


def release(cluster, fault):
    name = fault.partition(":")[0]
    if name in ("gil", "loader"):
        Path("release").write_bytes(b".")
    else:
        cluster.inside("kill", "-CONT" if name == "stop" else "-ALRM", Path(f"{name}.planted").read_text())


@pytest.mark.longest
@pytest.mark.parametrize("backend", ["nsys", "torch"])
def test_each_fault_is_named_with_its_rank_host_and_line(cluster, backend):
    # The sleep is inside the window.
    *pauses, last = ["absent:2:-1", "sleep:1:3", "gil:0:20", "loader:2:30", "stop:1:40", "skip:2:50"]
    job = hanging(*pauses, last, backend=backend)
    for fault in pauses:
        assert_names(job, verdict_on(job, fault), fault)
        release(cluster, fault)
    assert_names(job, hang := verdict_on(job, last), last)
    assert hang.collective.startswith("`all_reduce` #") and hang.collective.endswith("of the default group")
    assert [group.ranks for group in hang.groups] == [[2], [0, 1, 3]]

    shown = torchx_prof("status", job.run_dir, code=1).stdout
    assert "RUNNING, hung" in shown and hang.text in shown and " running " not in shown
    assert json.loads(torchx_prof("status", job.run_dir, "--json", code=1).stdout)["hung"] is True
    now = json.loads(torchx_prof("stacks", job.run_dir, "--json").stdout)
    assert (now["text"], now["ranks"], now["step"]) == (hang.text, [2], 50)
    assert hang.text in job.logs(0, "stderr") and hang.text in Path(f"slurm-{job.id}.out").read_text()

    job.cancel()
    assert job.wait(WAIT_S).hang.text == hang.text
    report = job.report().to_json()
    assert (report["verdict"], report["findings"][0]["kind"]) == (hang.text, "hang")
    assert (report["hang"]["ranks"], report["hang"]["step"], report["failure"]) == ([2], 50, None)
    # On a crowded machine, the job may have stood still at other steps too.
    recorded = {(pause["step"] or -1, *pause["ranks"]) for pause in report["pauses"]}
    assert recorded >= {(int(step), int(rank)) for _, rank, step in (fault.split(":") for fault in pauses)}
    assert (
        CAUSES["skip"][1].replace("<", "&lt;").replace(">", "&gt;")
        in (job.run_dir / "report.html").read_text()
    )
    assert captured(job.run_dir) == on_each(4, [2, 3])
    # The program's own faulthandler would have written this.
    assert "most recent call first" not in "".join(job.logs(rank) for rank in range(4))


def test_a_pause_that_ends_is_recorded_and_is_no_hang(cluster):
    job = held(9, hang_timeout=3, env={"STEPS": 30})
    eventually(lambda: job.status().hung)
    Path("go").touch()
    assert not succeeded(job).hung
    report = job.report().to_json()
    (pause,) = report["pauses"]
    assert report["hang"] is None and "hang" not in [finding["kind"] for finding in report["findings"]]
    assert pause["step"] == 9 and pause["duration_ns"] >= 3e9 and pause["text"] in report["notes"]
    assert "that was a pause, and no hang" in job.logs(0, "stderr")
    assert "hung" not in torchx_prof("status", job.run_dir).stdout


def test_on_hang_cancel_frees_the_allocation_once_the_evidence_is_saved(scheduler, gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    stop = "4:os.kill(os.getpid(), 19) if rank == '1' else time.sleep(1000)"
    profile = Profile(steps="1:3", hang_timeout=3, on_hang="cancel", gpu_metrics="off")
    env = {"RUN": stop, "CUDA_VISIBLE_DEVICES": "1"}
    job = submit(LIGHT, nodes=2, env=env, profile=profile, scheduler=scheduler)
    status = job.wait(WAIT_S)
    assert (status.state, status.exit_code) == ("CANCELLED", 143) and "on_hang=cancel" in status.cause
    assert (status.hang.ranks, status.hang.kind) == ([1], "stopped")
    assert [(gpu.util_pct, gpu.power_w) for gpu in status.hang.groups[0].gpus] == [(91, 350)]
    (evidence,) = job.run_dir.glob("attempt-0/hangs/*.evidence.jsonl")
    assert [json.loads(line)["state"] for line in evidence.read_text().splitlines()] == ["running", "stopped"]
    assert captured(job.run_dir) == on_each(2, [1, 2])


def test_a_rank_that_is_already_dead_is_named_where_nothing_ends_its_peers(cluster, monkeypatch):
    monkeypatch.setenv("RUN", "4:wait = time.sleep; sys.exit(3) if rank == '1' else wait(1000)")
    flags = "--steps none --hang_timeout 3 --on_hang cancel --out run"
    run("sbatch", "--nodes=2", "--wrap", f"srun torchx-prof exec {flags} -- {' '.join(LIGHT)}")
    eventually(Path("run/job.json").exists)
    status = Job("run").wait(WAIT_S)
    assert (status.state, status.hang.ranks, status.hang.kind) == ("CANCELLED", [1], "ended")
    findings = Job("run").report().findings
    assert [(finding.kind, finding.ranks) for finding in findings] == [("failure", [1]), ("hang", [1])]


def test_stacks_shows_a_healthy_job_whose_other_rank_never_steps_and_it_trains_on(cluster):
    idle = "0:while rank == '0' and not os.path.exists('stop'): time.sleep(0.2)"
    env = {"STEPS": 10**6, "STOP": "stop", "RUN": idle, "STEP_S": 0.1}
    job = submit(
        LIGHT,
        nodes=1,
        ranks_per_node=3,
        env=env,
        profile=Profile(steps="none", hang_timeout=3, on_hang="cancel"),
    )
    eventually(lambda: (progress := job.status().progress) and progress.step > 100)
    stacks = job.stacks()
    assert stacks.ranks == [] and stacks.step > 100 and f"is in step {stacks.step}" in str(stacks)
    assert sorted(rank for group in stacks.groups for rank in group.ranks) == [0, 1, 2]
    (own,) = (group for group in stacks.groups if group.ranks == [0])
    assert own.stack == [source_line(PROGRAMS / "light.py", "exec(", "<module>"), "<string>:1 in <module>"]
    Path("stop").touch()
    assert not succeeded(job).hung and job.report().pauses == []
    assert "has ended" in torchx_prof("stacks", job.run_dir, code=1).stderr


def test_under_torchrun_evidence_is_taken_before_a_short_timeout_ends_the_job():
    Path("launch.sh").write_text(
        f'exec {BIN}/torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 "$@"'
    )
    options = {"scheduler": "local_cwd", "backend": "torch", "steps": "none", "hang_timeout": 300}
    job = hanging("sleep:1:9", nodes=1, ranks=1, env={"TIMEOUT": 45}, launcher=("sh", "launch.sh"), **options)
    assert job.wait(WAIT_S).state == "FAILED"
    assert "The job hangs in step" not in job.logs(0, "stderr").partition("Timed out")[0]
    report = job.report()
    assert (report.hang.ranks, report.hang.source, report.failure) == ([1], ASLEEP, None), report.verdict


def test_the_report_leads_with_the_rank_that_raised_and_not_with_its_victims(cluster):
    job = hanging("raise:1:9", ranks=1, hang_timeout=300)
    status = job.wait(WAIT_S)
    report, line = job.report().to_json(), source_line(HANGING, "# raising", "misbehave")
    assert status.cause == "rank 1 exited with code 1 after an uncaught ValueError"
    who = f"Rank 1 on {status.ranks[1].host}"
    assert report["verdict"] == f"{who} failed first in step 9 at {line}, with ValueError: a bad batch of 7."
    assert (report["findings"][0]["ranks"], report["failure"]["stack"][-1]) == ([1], line)
    assert "hunter2" not in "".join(path.read_text() for path in job.run_dir.glob("attempt-0/status/*"))


def test_a_killed_rank_shows_its_last_memory_readings_against_the_limit(cluster):
    grow = "5:if rank == '1': kept = [(b'x' * 2**27, time.sleep(s)) for s in (1, 1, 2)]"
    grow += "; os.kill(os.getpid(), 9)"
    profile = Profile(steps="1:3", sbatch_args="--mem=450M")
    job = submit(LIGHT, nodes=2, env={"RUN": grow, "STEPS": 10**4}, profile=profile)
    assert job.wait(WAIT_S).exit_code == 137
    report = job.report()
    failure, readings = report.failure, report.failure.memory.rss
    assert (failure.rank, failure.signal, failure.memory.limit) == (1, "SIGKILL", 450 * 2**20)
    assert readings[0] < 3 * 2**27 < readings[-1]
    assert "killed by SIGKILL" in report.verdict and "450 MiB" in report.verdict
    assert report.findings[0].advice.startswith("Ask for more memory")
