"""Whatever becomes of nsys, the training goes on and the job ends. The window is 3:8.

`save_timeout` is longer than a test's patience, so a job that idles for it fails the test.
"""

import os
from pathlib import Path

import pytest

from tests.support.cluster import eventually
from tests.support.runs import (
    LIGHT,
    WAIT_S,
    captured,
    count,
    delete_in_use,
    held,
    nvtx_names,
    on_each,
    reported_steps,
    succeeded,
    torchx_prof,
)
from torchx_prof import Job

DAEMON = "nsys --start-agent"


def signal_all(cluster, name, pattern):
    pids = cluster.inside("pgrep", "--full", pattern).split()
    cluster.inside("kill", f"-{name}", *pids)
    return pids


def assert_lost(job, cluster, cause):
    for rank in succeeded(job).ranks:
        assert rank.status in ("missing", "partial") and cause in rank.reason
        assert not any("descriptors" in note for note in rank.notes)
    assert count("trained.*") == 2
    assert cluster.leftovers() == {}


def test_the_daemon_is_killed_while_the_window_opens(cluster):
    # Step 2 runs although nsys has not answered the call that was made as it began.
    job = held(1, env={"RUN": "2:open(f'ahead.{rank}', 'w').close()"})
    signal_all(cluster, "STOP", DAEMON)
    Path("go").touch()
    eventually(lambda: count("ahead.*") == 2)
    signal_all(cluster, "KILL", DAEMON)
    assert_lost(job, cluster, "nsys's daemon was killed")


def test_the_daemon_is_killed_while_the_window_closes(cluster):
    job = held(7)
    daemons = signal_all(cluster, "STOP", DAEMON)
    Path("go").touch()
    # Training reaches its end while nsys cannot answer.
    eventually(lambda: count("trained.*") == 2)
    cluster.inside("kill", "-KILL", *daemons)
    assert_lost(job, cluster, "nsys's daemon was killed")


def test_a_term_while_the_exit_waits_for_nsys_leaves_the_programs_code(cluster):
    job = held(7, nodes=1, env={"EXIT": 5})
    daemons = signal_all(cluster, "STOP", DAEMON)
    Path("go").touch()
    # With steps this short, the last count is sent only as the program exits.
    eventually(lambda: job.status().ranks[0].steps_seen == 12)
    signal_all(cluster, "TERM", "^[^ ]*python[^ ]* [^ ]*light.py")
    cluster.inside("kill", "-CONT", *daemons)
    assert job.wait(WAIT_S).exit_code == 5
    assert reported_steps(job.run_dir) == {0: [3, 4, 5, 6, 7]}


def test_the_daemon_answers_only_after_the_window(cluster):
    # The program wakes it, so that this happens well before the supervisor would give up.
    job = held(1, nodes=1, env={"RUN": f"9:os.system(\"pkill -CONT --full '^[^ ]*{DAEMON}'\")"})
    signal_all(cluster, "STOP", DAEMON)
    Path("go").touch()
    (rank,) = succeeded(job).ranks
    assert rank.reason == "nsys had not started window 0 after 10 s, so training went on"


def test_the_daemon_never_answers(cluster, shorten):
    shorten("host.stalls", "_LOOKS", 4)
    job = held(1)
    signal_all(cluster, "STOP", DAEMON)
    Path("go").touch()
    assert_lost(job, cluster, "nsys was stopped by a signal")


@pytest.mark.parametrize("name", ["KILL", "STOP"])
def test_the_keeper_is_killed_or_stopped(cluster, name):
    job = held(1, nodes=1, env={"EXIT": 5, "STEP_S": 0.2})
    signal_all(cluster, name, r"^\S*python\S* .* node\.keeper")
    Path("go").touch()
    status = job.wait(WAIT_S)
    assert status.exit_code == 5 and count("trained.*") == 1
    (rank,) = status.ranks
    assert rank.status == "complete" if name == "STOP" else "the keeper" in rank.reason


@pytest.mark.parametrize(("when", "step"), [("before", 0), ("inside", 5), ("as it closes", 7)])
def test_scratch_is_deleted(cluster, when, step):
    job = held(step, scratch="scratch")
    if when == "as it closes":
        signal_all(cluster, "STOP", DAEMON)
        Path("go").touch()
        eventually(lambda: count("trained.*") == 2)
    delete_in_use("scratch")
    Path("go").touch()
    assert_lost(job, cluster, f"the scratch folder in {Path('scratch').absolute()} was deleted")


def test_scratch_is_deleted_inside_a_torch_window(cluster):
    job = held(5, scratch="scratch", backend="torch", env={"RUN": "0:import torch"})
    delete_in_use("scratch")
    Path("go").touch()
    assert_lost(job, cluster, "was deleted")


def test_scratch_is_deleted_after_the_window(cluster):
    job = held(10, scratch="scratch")
    eventually(lambda: all(rank.settled for rank in job.status().ranks))
    delete_in_use("scratch")
    Path("go").touch()
    assert [rank.status for rank in succeeded(job).ranks] == ["complete"] * 2
    assert reported_steps(job.run_dir) == on_each(2, range(3, 8))


def alone(code, steps="3:8", exit_code=0, **env):
    env = {**os.environ, "STEPS": "12", "RUN": code, **env}
    done = torchx_prof("exec", "--out=run", f"--steps={steps}", "--", *LIGHT, env=env, code=exit_code)
    return Job("run").status().ranks[0], done


CLOSE_EACH = "for fd in range(3, 300):\n try: os.close(fd)\n except OSError: pass"


@pytest.mark.parametrize("code", ["0:os.closerange(3, 4096)", "5:os.closerange(3, 4096)", f"5:{CLOSE_EACH}"])
def test_a_program_that_closes_its_descriptors_keeps_its_profile(code):
    step, _, closing = code.partition(":")
    check = "assert not os.path.lexists(f'/proc/self/fd/{own}')"
    rank, _ = alone(f"{step}:own = os.open('.', 0)\n{closing}\n{check}")
    assert (rank.status, captured("run")) == ("complete", {0: [3, 4, 5, 6, 7]})


def test_native_code_that_closes_them_costs_only_the_profile():
    closing = "import ctypes; libc = ctypes.CDLL(None); [libc.close(fd) for fd in range(3, 300)]"
    rank, done = alone(f"1:{closing}; libc.printf(b'buffered')", exit_code=5, EXIT="5")
    assert rank.status == "missing" and "closed the descriptors by which nsys records it" in rank.reason
    assert done.stdout.endswith("buffered")


@pytest.mark.parametrize(
    ("code", "steps", "marked"),
    [
        ("0:os.environ.clear()", "3:5", [3, 4]),
        ("1:os.environ.clear()", "3:5", [3, 4]),
        ("4:os.environ.clear(); os._exit(0)", "all", [1, 2, 3]),
    ],
)
def test_a_program_that_clears_its_environment_keeps_its_profile(code, steps, marked):
    alone(code, steps)
    assert captured("run") == {0: marked}


@pytest.mark.parametrize("version", ["nsys", "old_nsys"])
def test_the_report_leaves_out_the_steps_around_the_window(version, request):
    """The program marks its work itself, and steps take long enough for nsys to record the one before."""
    source = """if True:
        import os, time, torchx_prof
        from torchx_prof.agent.backends.nvtx import Nvtx
        nvtx = Nvtx(os.environ["NVTX_INJECTION64_PATH"])
        for step in range(9):
            time.sleep(0.01)
            from torchx_prof.agent.startup import process
            while step in (2, 6) and process.agent.recorder.backend.closing:
                time.sleep(0.01)
            nvtx.end(nvtx.start(b"work %d" % step))
            torchx_prof.step()
    """
    nsys = request.getfixturevalue(version)
    torchx_prof("exec", "--out=run", "--steps=3:5,7:8", "--nsys", nsys, "--", LIGHT[0], "-c", source)
    first, second = sorted(Path("run").rglob("*.nsys-rep"))
    assert "work 2" in nvtx_names(first) and "work 6" in nvtx_names(second)
    (rank,) = Job("run").report().to_json()["ranks"]
    assert sorted(row["name"] for row in rank["averages"]["ranges"]) == ["work 3", "work 4", "work 7"]
    torchx_prof("timeline", "run", "--output=timeline.json")
    assert [step for step in range(9) if f"work {step}" in Path("timeline.json").read_text()] == [3, 4, 7]
