"""A profile that is missing always says why, and the training goes on."""

import gzip
import json
import os
import re
import shutil
import stat
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.cluster import eventually
from tests.support.runs import (
    LIGHT,
    TRAIN,
    WAIT_S,
    captured,
    held,
    reported_steps,
    run,
    succeeded,
    torchx_prof,
)
from torchx_prof import Profile, submit


def lone_rank(command=LIGHT, env=None, **options):
    job = submit(command, env=env, profile=Profile(**options), scheduler="local_cwd")
    return job, succeeded(job).ranks[0]


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        (LIGHT, {"steps": "10:15"}, "the window 10:15 was never reached: 8 steps were seen"),
        ([sys.executable, "-c", "import torch"], {}, "no step was ever seen; .*torchx_prof.step()"),
        ([sys.executable, "-I", "-c", "pass"], {}, "no step was ever seen, .* without -I"),
        (LIGHT, {"steps": "api"}, "never called cudaProfilerStart"),
        (["true"], {"steps": "api"}, "never called cudaProfilerStart"),
        (["true"], {"steps": "all"}, "recorded no step, range or CUDA call"),
        (LIGHT, {"backend": "torch", "steps": "3:6"}, "had not imported torch; .*backend=nsys"),
        (LIGHT, {"nsys": "/opt/none/nsys"}, "/opt/none/nsys was not found"),
        (LIGHT, {"nsys": "/bin/true"}, "does not answer like Nsight Systems"),
        (LIGHT, {"scratch": "/proc/none$RANK"}, r"no scratch space \(/proc/none0:"),
    ],
)
def test_no_profile_comes_with_a_cause(command, options, cause):
    job, rank = lone_rank(command, **options)
    assert rank.status in ("missing", "empty")
    assert re.search(cause, rank.reason)
    assert rank.reason in job.logs(0)
    assert rank.reason in torchx_prof("status", job.run_dir, code=1).stdout


def test_layers_without_torch_do_not_cost_the_steps():
    job, rank = lone_rank(steps="3:6", layers=".")
    assert (rank.status, captured(job.run_dir)) == ("complete", {0: [3, 4, 5]})
    assert "`layers` marks nothing, since the program had not imported torch" in rank.notes


def test_a_missing_nsys_is_in_the_first_line_of_the_log(cluster):
    job = submit(LIGHT, profile=Profile(nsys="/opt/none/nsys"))
    succeeded(job)
    first, second, *_ = job.logs(0, "stderr").splitlines()
    assert "training goes on unprofiled: /opt/none/nsys was not found on n" in first
    assert second == "err of rank 0"


def test_strict_fails_before_the_program_starts(scheduler):
    job = submit(
        LIGHT, ranks_per_node=2, profile=Profile(nsys="/opt/none/nsys", strict=True), scheduler=scheduler
    )
    status = job.wait(WAIT_S)
    assert (status.state, status.exit_code) == ("FAILED", 1)
    assert "was not found" in status.cause
    assert "of rank" not in job.logs(0)


def test_a_later_window_that_is_never_reached_leaves_the_rank_partial():
    job, rank = lone_rank(steps="1:3,6:12,50:51")
    assert [(window.status, window.steps) for window in rank.windows] == [
        ("complete", [1, 2]),
        ("partial", [6, 7]),
        ("missing", []),
    ]
    assert rank.status == "partial"
    assert captured(job.run_dir, window=1) == {0: [6, 7]}


def test_flags_that_this_nsys_refuses_cost_only_themselves():
    job, rank = lone_rank(steps="1:3", nsys_args="--from-the-future=true")
    assert captured(job.run_dir) == {0: [1, 2]}
    assert "from-the-future" in rank.notes[0]


@pytest.mark.parametrize("backend", ["nsys", "torch"])
def test_a_program_that_used_cuda_and_left_no_trace_of_it_is_called_out(backend):
    # No GPU is here to use, so the program only says that it has.
    pretend = (
        "import torch, runpy, torchx_prof.agent.gpu as gpu; gpu.in_use = lambda: True; gpu.drain = dict;"
    )
    _, rank = lone_rank(
        [sys.executable, "-c", f"{pretend} runpy.run_path({LIGHT[1]!r})"], steps="2:4", backend=backend
    )
    assert (rank.status, rank.windows[0].steps) == ("partial", [2, 3])
    assert "CUDA was never traced" in rank.reason


@pytest.mark.parametrize("backend", ["nsys", "torch"])
def test_only_nsyss_own_report_holds_the_environment(cluster, monkeypatch, backend):
    secret = "hf_0123456789abcdef"
    monkeypatch.setenv("HF_TOKEN", secret)
    before = os.umask(0o027)
    try:
        job = submit(["python", TRAIN], profile=Profile(steps="3:6", backend=backend))
    finally:
        os.umask(before)
    succeeded(job)
    assert ("with HF_TOKEN" in job.logs(0) or ", HF_TOKEN" in job.logs(0)) == (backend == "nsys")
    written = [path for path in Path().rglob("*") if path.is_file() and path.suffix != ".nsys-rep"]
    assert len(written) > 8
    for path in written:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert secret.encode() not in content, path
    modes = {
        (path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [job.run_dir, *job.run_dir.rglob("*")]
    }
    assert modes == {(True, 0o750), (False, 0o640)}


def test_doctor_on_the_compute_nodes(cluster):
    lines = run("srun", "--nodes=2", "torchx-prof", "doctor", "--json").stdout.splitlines()
    answers = sorted(map(json.loads, lines), key=lambda answer: answer["host"])
    assert [answer["host"] for answer in answers] == ["n1", "n2"]
    for answer in answers:
        checks = {check["name"]: check for check in answer["checks"]}
        assert " ".join(checks) == "torchx submitit slurm output scratch nvml nsys window counters"
        assert "3 of 3 steps" in checks["window"]["text"]
        assert all(check["fix"] for check in checks.values() if check["result"] != "ok")


def test_doctor_gives_a_fix_for_each_failure(bare_cluster):
    Path("file").touch()
    text = torchx_prof("doctor", "--nsys=/none", "--out=file/run", "--scratch=/proc/none", code=1).stdout
    assert [line.split()[1] for line in text.splitlines() if line.startswith("  failed")] == [
        "output",
        "scratch",
        "nsys",
    ]
    assert "no accounting" in text
    assert text.count("fix:") >= 4


def test_an_export_may_outlast_nsyss_session(nsys):
    """The session is killed 5 s after the program's end, and a large trace takes longer to export."""
    shutil.copy(shutil.which("sleep"), "nsys-export")
    slowly = f'[ "$1" != export ] || {Path("nsys-export").absolute()} 8 || exit'
    Path("nsys").write_text(f'#!/bin/sh\n{slowly}\nexec {nsys} "$@"\n')
    Path("nsys").chmod(0o755)
    _, rank = lone_rank(steps="2:5", nsys=Path("nsys").absolute())
    assert (rank.status, rank.windows[0].steps) == ("complete", [2, 3, 4])


def test_a_killed_saver_is_named_and_its_trace_still_reported(nsys):
    Path("nsys").write_text(f'#!/bin/sh\n[ "$1" = export ] && kill -KILL $PPID\nexec {nsys} "$@"\n')
    Path("nsys").chmod(0o755)
    job, rank = lone_rank(steps="2:5", nsys=Path("nsys").absolute())
    assert (rank.status, rank.reason) == (
        "partial",
        "its events were not counted: the process that saves window 0 was killed by SIGKILL",
    )
    assert rank.reason in job.logs(0)
    assert reported_steps(job.run_dir) == {0: [2, 3, 4]}


def test_a_killed_closing_report_is_named(scheduler, tmp_path, monkeypatch):
    # Of the job's processes, only that one draws tables.
    (tmp_path / "rich.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    job = submit(LIGHT, profile=Profile(steps="2:5"), scheduler=scheduler)
    assert succeeded(job).ranks[0].status == "complete"
    assert f"report was killed by SIGKILL; run: torchx-prof report {job.run_dir}" in job.logs(0)


@pytest.mark.parametrize(("step", "first", "code"), [(1, [3, 4, 5], 0), (4, [3], 0), (1, [3, 4, 5], 5)])
def test_a_handled_hang_up_costs_no_later_window(cluster, step, first, code):
    handler = "0:import signal; signal.signal(signal.SIGHUP, lambda *_: open('go', 'w').close())"
    job = held(step, nodes=1, steps="3:6,8:11", env={"RUN": handler, "STEP_S": 0.1, "EXIT": code})
    cluster.inside("scancel", "--signal=HUP", job.id)
    status = job.wait(WAIT_S)
    assert [window.steps for window in status.ranks[0].windows] == [first, [8, 9, 10]]
    assert status.ranks[0].reason == (None if step == 1 else "cut short after 1 of its steps: SIGHUP")
    assert status.cause == ("rank 0 exited with code 5, soon after the job got SIGHUP" if code else None)


def test_a_window_that_a_handled_term_kept_shut_says_so(cluster):
    handler = "0:import signal; signal.signal(signal.SIGTERM, lambda *_: open('go', 'w').close())"
    job = held(1, nodes=1, steps="8:11", env={"RUN": handler, "STEP_S": 0.2})
    cluster.inside("scancel", "--signal=TERM", job.id)
    assert (
        job.wait(WAIT_S).ranks[0].reason.startswith("the window 8:11 was not opened: the job was cancelled")
    )


@pytest.mark.parametrize("steps", ["3:6", "all"])
def test_a_crash_at_start_up_points_to_the_log(scheduler, steps):
    job = submit(
        [sys.executable, "-c", "import no_such_package"], profile=Profile(steps=steps), scheduler=scheduler
    )
    (rank,) = job.wait(WAIT_S).ranks
    assert rank.reason.startswith("the program exited with code 1") and "optimizer" not in rank.reason
    assert rank.logs["stderr"] in rank.reason
    last_line = "ModuleNotFoundError: No module named 'no_such_package'"
    assert rank.reason.endswith(last_line) and last_line in torchx_prof("status", job.run_dir, code=1).stdout


@pytest.mark.parametrize(("step", "doing"), [(1, "has not been reached yet"), (5, "is being recorded")])
def test_a_healthy_capture_in_progress_is_pending(step, doing):
    job = held(step, nodes=1, scheduler="local_cwd")
    try:
        eventually(lambda: doing in job.status().ranks[0].reason)
        for text in (torchx_prof("status", job.run_dir).stdout, str(job.report())):
            assert "pending" in text and "missing" not in text
    finally:
        Path("go").touch()
    assert succeeded(job).ranks[0].status == "complete"


@pytest.mark.parametrize("how", ["ro", "size=4k"])
def test_a_tmp_that_nsys_cannot_write_to_is_named(how):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        # The checkout may itself be in /tmp, and must stay in sight.
        keep = f"mkdir {folder}/tmp; mount --rbind /tmp {folder}/tmp; mount -t tmpfs -o size=4k none /tmp"
        keep += f"; ln -s {folder}/tmp/* /tmp; cat /dev/zero >/tmp/filler; mount -o remount,{how} /tmp"
        unshared = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{keep}; exec "$@"', "sh"]
        env = {**os.environ, "TMPDIR": folder}
        done = run(*unshared, "torchx-prof", "exec", "--steps=1:3", "--", *LIGHT, cwd=folder, env=env)
    assert "training goes on unprofiled: nsys cannot write its CUDA config to /tmp" in done.stderr
    assert done.stdout == "out of rank 0\n"
