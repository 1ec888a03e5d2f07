import html
import importlib.metadata
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from torchx.specs import AppDef, Resource, Role

from tests.report.large import assert_merging_changes_nothing, node_files_in
from tests.support.cluster import eventually
from tests.support.repository import make_repository
from tests.support.runs import (
    LIGHT,
    TRAIN,
    WAIT_S,
    batch_job,
    captured,
    on_each,
    run,
    seen_by,
    succeeded,
    torchx,
    torchx_prof,
)
from torchx_prof import BadInput, Job, Profile, load_report, submit
from torchx_prof.launch.runs import list_runs
from torchx_prof.summary import node_file

MAIN_JOB = ["prof.component", "-j", "2x2", "--gpu", "2", "--script", TRAIN, "--steps", "3:6"]


def test_torchx_run_leaves_a_report_per_rank_with_the_steps_asked_for(scheduler):
    commit = make_repository()
    done = torchx("run", "-s", scheduler, "--log", *MAIN_JOB)
    (run_dir,) = Path("prof-runs").glob("train-*")
    assert f"run folder: {run_dir.absolute()}" in done.stderr
    assert captured(run_dir) == on_each(4, [3, 4, 5])
    assert [rank.status for rank in succeeded(run_dir).ranks] == ["complete"] * 4

    verdict = str(load_report(run_dir)).splitlines()[0]
    assert re.search(
        rf"{'train-metrics/0' if scheduler == 'slurm' else ''}\S* {re.escape(verdict)}", done.stderr
    )
    assert verdict in html.unescape(re.sub("</?code>", "`", (run_dir / "report.html").read_text()))
    assert not list(Path("tmp").glob("torchx-prof-*"))
    merged = [node_file.decode(file.read_bytes()) for file in node_files_in(run_dir)]
    assert sorted(sum(bool(member.windows) for member in node.members) for node in merged) in ([2, 2], [4])
    assert_merging_changes_nothing(run_dir)

    manifest = json.loads((run_dir / "run.json").read_text())
    assert manifest["command"].endswith(f" {TRAIN}") and "nsys" not in manifest["command"]
    assert manifest["git"] == {"commit": commit, "dirty": False}
    assert manifest["versions"]["torch"].startswith(importlib.metadata.version("torch"))
    assert manifest["versions"].keys() >= {"torchx_prof", "torchx", "python", "nsys"}
    (listed,) = json.loads(torchx_prof("runs", "--json").stdout)["runs"]
    assert (listed["state"], listed["commit"], listed["world_size"]) == ("SUCCEEDED", commit, 4)
    report = load_report(run_dir)
    assert (listed["step_ns"], listed["verdict"]) == (report.step_ns, report.verdict)
    assert json.loads((run_dir / "attempt-0/headline.json").read_text())["verdict"] == report.verdict


@pytest.mark.parametrize("version", ["nsys", "old_nsys"])
def test_submit_runs_the_main_job(cluster, version, request):
    profile = Profile(steps="3:6", nsys=request.getfixturevalue(version))
    job = submit(["python", TRAIN], nodes=2, ranks_per_node=2, gpus_per_node=2, profile=profile)
    status = succeeded(job)
    assert captured(job.run_dir) == on_each(4, [3, 4, 5])
    assert [rank.host for rank in status.ranks] == ["n1", "n1", "n2", "n2"]
    assert "iteration 15" in job.logs(0)
    assert job.report().facts["nsys"] == run(profile.nsys, "--version").stdout.split()[-1]
    assert "commit" not in job.report().facts
    steps = [[step["step"] for step in rank["steps"]] for rank in job.report().to_json()["ranks"]]
    assert steps == [[3, 4, 5]] * 4
    steps_of_job = cluster.inside("sacct", "--noheader", "--parsable2", "--format=JobID", f"--jobs={job.id}")
    assert set(steps_of_job.split()) <= {job.id, f"{job.id}.batch", f"{job.id}.0"}


def test_the_torch_backend_needs_no_nsys(cluster):
    profile = Profile(
        steps="3:6", backend="torch", nsys="/nowhere", ranks="1-2", layers="0$", tensor_stats="mean"
    )
    job = submit(["python", TRAIN], nodes=2, ranks_per_node=2, profile=profile)
    statuses = [rank.status for rank in succeeded(job).ranks]
    assert statuses == ["not_profiled", "complete", "complete", "not_profiled"]
    assert captured(job.run_dir) == {1: [3, 4, 5], 2: [3, 4, 5]}
    assert ["top operators" in job.logs(rank, "stderr") for rank in (1, 2)] == [True, False]
    assert {row["step"] for row in job.report().to_json()["tensor_stats"]} == {3, 4, 5}
    assert {"torch", "nsys"} & job.report().facts.keys() == {"torch"}


def test_ranks_get_torchruns_variables_and_all_of_their_nodes_gpus(cluster, tmp_path):
    succeeded(submit(LIGHT, nodes=2, ranks_per_node=3, gpus_per_node=3, env={"SEEN": tmp_path}))
    envs = [seen_by(tmp_path, rank)["env"] for rank in range(6)]
    for rank, env in enumerate(envs):
        expected = {"RANK": rank, "LOCAL_RANK": rank % 3, "GROUP_RANK": rank // 3, "SLURM_PROCID": rank}
        expected |= {"WORLD_SIZE": 6, "LOCAL_WORLD_SIZE": 3, "MASTER_ADDR": "n1", "SLURM_CPUS_PER_TASK": 2}
        expected |= {"MASTER_PORT": envs[0]["MASTER_PORT"], "CUDA_VISIBLE_DEVICES": "0,1,2"}
        assert {name: env[name] for name in expected} == {
            name: str(value) for name, value in expected.items()
        }


def test_two_jobs_on_one_node_do_not_share_a_port(scheduler, tmp_path):
    listen = "import os, socket, runpy; s = socket.create_server(('', int(os.environ['MASTER_PORT'])));"
    command = [sys.executable, "-c", f"{listen} runpy.run_path({LIGHT[1]!r})"]
    options = {"scheduler": scheduler, "profile": Profile(steps="1:2")}
    options |= {"sbatch_args": "--nodelist=n1"}
    jobs = [submit(command, env={"HOLD": f"3:{tmp_path}/go{n}"}, **options) for n in range(2)]
    eventually(lambda: len(list(tmp_path.glob("go?.0.0"))) == 2 or any(job.status().ended for job in jobs))
    for n in range(2):
        (tmp_path / f"go{n}").touch()
    for job in jobs:
        succeeded(job)
        assert captured(job.run_dir) == {0: [1]}


def test_old_nsys_records_several_windows(old_nsys):
    profile = Profile(steps="1:3,5:6", nsys=old_nsys, after="exit")
    job = submit(LIGHT, env={"STEPS": "1000000"}, profile=profile, scheduler="local_cwd")
    succeeded(job)
    assert [captured(job.run_dir, window=window) for window in range(2)] == [{0: [1, 2]}, {0: [5]}]


def test_each_window_is_reported_while_the_job_still_trains(tmp_path):
    profile = Profile(steps="1:3,3:4,6:9")
    env = {"STEPS": "12", "HOLD": f"5:{tmp_path}/go"}
    job = submit(LIGHT, ranks_per_node=2, env=env, profile=profile, scheduler="local_cwd")
    eventually(lambda: [w.status for rank in job.status().ranks for w in rank.windows] == ["complete"] * 4)
    ranks = json.loads(torchx_prof("report", job.run_dir, "--json", code=None).stdout)["ranks"]
    assert [[step["step"] for step in rank["steps"]] for rank in ranks] == [[1, 2, 3]] * 2
    assert "RUNNING" in torchx_prof("status", job.run_dir).stdout
    assert [entry.state for entry in list_runs("prof-runs")] == ["RUNNING"]
    (tmp_path / "go").touch()
    succeeded(job)
    windows = [captured(job.run_dir, window=window) for window in range(3)]
    assert windows == [on_each(2, [1, 2]), on_each(2, [3]), on_each(2, [6, 7, 8])]


def test_a_job_that_trains_on_gets_its_verdict_in_the_log(cluster, tmp_path, shorten):
    shorten("node.entry.batch", "_WATCH_INTERVAL_S", 1)
    job = submit(LIGHT, nodes=2, env={"HOLD": f"7:{tmp_path}/go"}, profile=Profile(steps="1:6"))
    eventually(lambda: "to see it again" in job.logs(0))
    assert job.status().state == "RUNNING"
    assert str(job.report()).splitlines()[0] in job.logs(0)
    (listed,) = list_runs("prof-runs")
    assert listed.state == "RUNNING" and listed.step_ns and listed.verdict in job.logs(0)
    # The supervisors and their helpers import from a copy in memory, and not from the run folder.
    for rank in job.status().ranks:
        held_open = cluster.inside("sh", "-c", f"readlink /proc/{rank.process.partition(':')[0]}/fd/*; true")
        assert "/memfd:runtime.zip" in held_open and str(job.run_dir / "runtime.zip") not in held_open


def test_all_records_the_whole_program():
    job = submit(["python", TRAIN, "--iterations=4"], profile=Profile(steps="all"), scheduler="local_cwd")
    assert succeeded(job).ranks[0].status == "complete"
    assert captured(job.run_dir) == {0: [0, 1, 2, 3]}


@pytest.mark.parametrize("backend", ["nsys", "torch"])
def test_after_exit_ends_every_rank_once_all_traces_are_whole(cluster, backend):
    profile = Profile(steps="3:6", after="exit", ranks=[0, 3], backend=backend)
    job = submit(["python", TRAIN, "--iterations=1000000"], nodes=2, ranks_per_node=2, profile=profile)
    status = succeeded(job)
    assert [(rank.exit_code, rank.ending) for rank in status.ranks] == [(0, None)] * 4
    assert captured(job.run_dir) == {0: [3, 4, 5], 3: [3, 4, 5]}


def test_no_ranks_runs_the_job_unprofiled_and_says_so(capfd):
    job = submit(LIGHT, ranks_per_node=2, profile=Profile(ranks=[]), scheduler="local_cwd")
    assert [rank.status for rank in succeeded(job).ranks] == ["not_profiled"] * 2
    assert "runs unprofiled" in capfd.readouterr().err
    assert job.logs(1).startswith("out of rank 1\nerr of rank 1\n")


def test_empty_values_survive_the_trip_to_the_node(cluster, gpus, tmp_path):
    Path("site.toml").write_text(
        'trace = ["cuda", "osrt"]\nnsys_args = ["--backtrace=none"]\nsteps = "1:3"\n'
    )
    words = [
        "--config",
        "site.toml",
        "--trace",
        "",
        "--nsys_args=",
        "--out",
        "run",
        "--env",
        f"SEEN={tmp_path}",
    ]
    # The node's own environment must not fill in what was left empty.
    env = {**os.environ, "TORCHX_PROF_TRACE": "cuda"}
    torchx("run", "-s", "slurm", "prof.component", "-j", "1x1", *words, "--", *LIGHT, env=env)
    succeeded("run")
    assert captured("run") == {0: [1, 2]}
    assert "n1 profile --trace=nvtx\n" in (gpus / "calls").read_text()
    options = json.loads(Path("run/run.json").read_text())["options"]
    assert (options["trace"], options["nsys_args"]) == ([], [])


def test_torchx_options_logs_and_job_dir(cluster):
    shutil.copy(LIGHT[1], "light.py")
    commit = make_repository()
    cfg = "partition=gpu,time=7,comment=a test,job_dir=work"
    words = [
        "prof.component",
        "-j",
        "2x2",
        "--gpu",
        "1",
        "--ranks",
        "0-2",
        "--script",
        "light.py",
        "--steps",
        "1:2",
    ]
    handle = torchx(
        "run", "-s", "slurm", "-cfg", cfg, "--wait", *words, "--sbatch_args=--nice=5"
    ).stdout.strip()
    shown = cluster.inside("scontrol", "show", "job", handle.rpartition("/")[2])
    for setting in ("TimeLimit=00:07:00", "Comment=a test", "Nice=5", f"WorkDir={Path('work').absolute()}"):
        assert setting in shown
    for replica, rank in (
        ("light-metrics/0", 0),
        ("light/0", 1),
        ("light-metrics/1", 2),
        ("light-unprofiled/0", 3),
    ):
        assert f"err of rank {rank}" in torchx("log", f"{handle}/{replica}").stdout
    assert "out of rank 1" in torchx("log", "--streams", "stdout", f"{handle}/light/0").stdout
    assert captured(next(Path("prof-runs").iterdir())) == on_each(3, [1])
    assert load_report(*Path("prof-runs").iterdir()).facts["commit"] == commit[:7]


def test_a_dry_run_writes_nothing_and_its_script_runs_by_hand(cluster):
    command = [*LIGHT, "--token", "hunter2"]
    printed = torchx(
        "run", "-s", "slurm", "--dryrun", "prof.component", "--out=run", "--steps=1:3", "--", *command
    )
    assert [path.name for path in Path().iterdir()] == ["tmp"]
    script = printed.stdout[printed.stdout.index("#!/bin/bash") :]
    commit = make_repository()
    batch_job(input=script)
    Path("tracked").write_text("changed")
    second = batch_job(input=script)
    # The second found the folder taken, and went beside it.
    assert captured("run") == captured(f"run-{second}") == on_each(2, [1, 2])
    # A saved script runs the code as it is then, and not as it was at the dry run.
    facts = [load_report(name).facts for name in ("run", f"run-{second}")]
    assert [each["commit"] for each in facts] == [commit[:7], f"{commit[:7]}, with uncommitted changes"]
    assert facts[0]["command"].endswith("light.py --token '***'")
    assert "hunter2" not in Path("run/run.json").read_text() + Path("run/report.html").read_text()


def test_a_failing_rank_ends_the_job_with_its_code(scheduler, tmp_path):
    env = {"FAIL": "2:4:42", "HOLD": f"5:{tmp_path}/never"}
    job = submit(LIGHT, nodes=2, ranks_per_node=2, env=env, profile=Profile(steps="2:7"), scheduler=scheduler)
    status = job.wait(WAIT_S)
    assert (status.state, status.exit_code, status.cause) == ("FAILED", 42, "rank 2 exited with code 42")
    assert captured(job.run_dir)[2] == [2, 3]
    assert [(entry.state, entry.verdict[:6]) for entry in list_runs("prof-runs")] == [("FAILED", "Rank 2")]
    if scheduler == "slurm":
        assert "ExitCode=42:0" in run("scontrol", "show", "job", job.id).stdout


def test_a_missing_program_is_named(scheduler):
    status = submit(["no-such-program"], scheduler=scheduler).wait(WAIT_S)
    assert status.exit_code == 127
    assert "no-such-program: No such file or directory" in status.cause


def test_max_retries_requeues_and_keeps_each_attempt(cluster):
    job = submit(LIGHT, env={"FAIL": "0:4:9"}, max_retries=1, profile=Profile(steps="2:7"))
    status = job.wait(WAIT_S)
    assert (status.attempt, status.exit_code) == (1, 9)
    assert captured(job.run_dir, attempt=0) == captured(job.run_dir, attempt=1) == {0: [2, 3]}
    assert job.logs(0).count("out of rank 0") == 2


def test_without_accounting_the_folder_is_printed_before_torchx_crashes(bare_cluster):
    done = torchx("run", "-s", "slurm", "prof.component", "--steps=1:3", "--out=run", "--", *LIGHT, code=None)
    assert done.stderr.index("run folder:") < done.stderr.index("Launched app")
    assert done.stderr.endswith(f"follow it with: torchx-prof status {Path('run').resolve()}\n")
    assert "Traceback" not in done.stderr
    succeeded("run")
    assert captured("run") == on_each(2, [1, 2])
    assert "SUCCEEDED" in torchx_prof("status", "run").stdout


def test_status_after_a_cancel_in_the_queue(bare_cluster):
    job = submit(LIGHT, sbatch_args=["--hold"])
    assert job.status().state == list_runs("prof-runs")[0].state == "PENDING"
    with pytest.raises(TimeoutError):
        job.wait(0.1)
    with pytest.raises(BadInput, match="holds another run"):
        submit(LIGHT, profile=Profile(out=job.run_dir))
    job.cancel()
    assert job.wait(WAIT_S).state == list_runs("prof-runs")[0].state == "CANCELLED"
    assert "never started" in torchx_prof("status", job.run_dir, code=1).stdout


def test_a_job_that_sbatch_refuses_leaves_no_run_folder(cluster, capfd):
    with pytest.raises(BadInput, match="nothing was queued"):
        submit(LIGHT, cfg={"partition": "nope"}, profile=Profile(out="run"))
    assert "invalid partition" in capfd.readouterr().err.lower()
    assert not Path("run").exists()


@pytest.mark.parametrize("cfg", ["partition=nope", "partition=nope,job_dir=copy"])
def test_torchx_run_shows_sbatchs_refusal_and_no_traceback(cluster, cfg):
    done = torchx("run", "-s", "slurm", "-cfg", cfg, "prof.component", "--out=run", "--", *LIGHT, code=1)
    assert "invalid partition" in done.stderr.lower()
    assert done.stderr.endswith("nothing was queued: sbatch refused the job\n")
    assert not Path("run").exists()


def test_an_appdef_keeps_its_macros(scheduler, tmp_path):
    args = [LIGHT[1], "${app_id}", "${replica_id}", "$$HOME", "${rank0_env}"]
    role = Role("w", "", entrypoint=LIGHT[0], args=args, env={"SEEN": str(tmp_path)}, num_replicas=2)
    role.resource = Resource(1, 0, 4000)
    job = submit(AppDef("app", [role]), profile=Profile(steps="2:4"), scheduler=scheduler)
    succeeded(job)
    seen = seen_by(tmp_path, 1)
    assert seen["args"][:3] == [job.id, "1", "$HOME"]
    assert seen["env"][seen["args"][3]] == {"slurm": "n1", "local_cwd": "localhost"}[scheduler]
    assert captured(job.run_dir) == on_each(2, [2, 3])


def test_a_notebook_can_submit_and_a_new_process_can_follow(scheduler):
    cell = (
        "import threading, torchx_prof as tp\n"
        "profile = tp.Profile(steps='1:4', out='run')\n"
        f"go = lambda: tp.submit({LIGHT}, scheduler={scheduler!r}, profile=profile)\n"
        "thread = threading.Thread(target=go); thread.start(); thread.join()"
    )
    assert "Traceback" not in run(sys.executable, "-", input=cell).stderr
    job = Job("run")
    succeeded(job)
    assert captured("run") == {0: [1, 2, 3]}
    assert "out of rank 0" in job.logs(0)
