"""What `capture` and `status` answer in each state of a job. The test plays the job's one node."""

import contextlib
import json
import pty
import shutil
import time
from dataclasses import replace

import pytest

from tests.needs import ROOT
from tests.support.clock import FakeClock
from torchx_prof import BadInput, Job, Profile, RunFailed
from torchx_prof.cli import capture as command
from torchx_prof.cli.main import main
from torchx_prof.launch.capture import CaptureClient
from torchx_prof.launch.progress import progress_of
from torchx_prof.rundir import claim, outcome, pulse, window_request
from torchx_prof.rundir.folder import RunDir
from torchx_prof.rundir.manifest import new_manifest
from torchx_prof.rundir.pulse import NodePulse, RankPulse
from torchx_prof.rundir.status import RankStatus, WindowStatus

NS = 10**9


class FakeJob:
    """Ten steps a second, from step 1000."""

    def __init__(self, folder, monkeypatch, size=1, **options):
        self.run, self.clock, self.scheduled = RunDir(folder / "run"), FakeClock(), "RUNNING"
        claim.claim(
            self.run, new_manifest("7", "job", size, Profile(**{"steps": "none", **options}).to_json(), {})
        )
        self.attempt = self.run.attempt(0)
        self.attempt.write_status(RankStatus(0, "node0", "running", "complete"))
        self.attempt.watch.mkdir()
        self.rank = RankPulse(0, step_us=100_000, short_step_us=100_000, profiled=True)
        self.stopped_at, self.skew_s, self.silent, self.told = None, 0, False, []
        self.clock.meanwhile = self.beat
        self.beat()
        monkeypatch.setattr(Job, "_scheduler_state", lambda job: self.scheduled)

    def beat(self):
        stepped_at = self.stopped_at or self.clock.now
        self.rank.step = self.rank.steps_seen = int(10 * stepped_at) - 9000
        self.rank.last_step_ns = int((stepped_at + self.skew_s) * NS)
        if not self.silent:
            node = NodePulse("node0", self.clock.time_ns() + self.skew_s * NS, [self.rank])
            (self.attempt.watch / f"node{pulse.SUFFIX}").write_bytes(node.to_line())

    @property
    def client(self):
        return CaptureClient(Job(self.run.path), self.told.append, self.clock)


@pytest.fixture
def new_job(tmp_path, monkeypatch):
    return lambda **options: FakeJob(tmp_path, monkeypatch, **options)


@pytest.mark.parametrize("skew_s", [0, 3600, -10])
def test_the_steps_lie_a_few_seconds_ahead_whatever_the_nodes_clock_says(new_job, skew_s):
    job = new_job()
    job.skew_s = skew_s
    request = job.client.request(3)
    assert (request.window, len(request.steps), request.notes) == (0, 3, [])
    assert 50 <= request.steps.start - job.rank.step <= 70
    assert window_request.latest_request(job.attempt.watch).steps == request.steps
    with pytest.raises(RunFailed, match=r"another capture is under way: window 0 \(steps 10"):
        job.client.request(3)


def test_the_steps_lie_ahead_of_a_node_that_has_run_ahead(new_job):
    job = new_job()
    ahead = RankPulse(1, 1500, 1500, job.clock.time_ns(), 100_000, 100_000, profiled=True)
    (job.attempt.watch / "other.pulse").write_bytes(
        NodePulse("other", job.clock.time_ns(), [ahead]).to_line()
    )
    assert 1550 <= job.client.request(3).steps.start <= 1575


def test_it_waits_for_the_node_of_the_profiled_rank(new_job):
    job = new_job(size=2, ranks="1")
    job.rank.profiled, began = False, job.clock.now

    def nodes():
        job.beat()
        if job.clock.now > began + 2:
            late = NodePulse("late", job.clock.time_ns(), [replace(job.rank, rank=1, profiled=True)])
            (job.attempt.watch / "late.pulse").write_bytes(late.to_line())

    job.beat()
    job.clock.meanwhile = nodes
    assert job.client.request(3).window == 0 and "waiting for the job's first steps" in job.told


def test_a_request_over_a_planned_window_starts_after_it(new_job):
    request = new_job(steps="10:15,1050:1070").client.request(5)
    assert (request.window, request.steps.start) == (2, 1091)
    assert request.notes == ["it starts after the planned window 1, which was in its way"]


def test_it_waits_until_this_host_is_shown_the_saved_window(new_job):
    job = new_job()
    client = job.client
    request, began = client.request(3), job.clock.now

    def node():
        waited = job.clock.now - began
        if waited > 3:
            job.rank.window, job.rank.window_state = 0, "planned" if waited < 7 else "saved"
        if waited > 60:
            windows = [WindowStatus(0, "complete")]
            job.attempt.write_status(RankStatus(0, "node0", "running", "complete", windows=windows))
        job.beat()

    job.clock.meanwhile = node
    client.wait(request)
    assert job.clock.now - began == pytest.approx(61, abs=1)
    assert [text.partition(";")[0] for text in dict.fromkeys(t.partition(";")[0] for t in job.told)] == [
        "asking where the job is",
        "window 0: not yet heard of on 1 rank",
        "window 0: planned on 1 rank",
        "window 0 is saved",
    ]


def end(job):
    job.scheduled, job.rank.ended = "COMPLETED", True
    outcome.record_end(job.attempt, 0)


def fail(job):
    outcome.record_failure(job.attempt, outcome.Failure(0, 3, 0, "rank 0 exited with code 3", False))


CHANGES = {
    "requeued": lambda job: setattr(job, "scheduled", "PENDING"),
    "ended": end,
    "failing": fail,
    "cancelled": lambda job: setattr(job.rank, "refusal", "the job is ending: it was cancelled"),
    "hung": lambda job: setattr(job, "stopped_at", job.clock.now - 45),
    "suspended": lambda job: setattr(job, "silent", True),
    "starting": lambda job: setattr(job.rank, "step_us", 0),
    "unprofiled": lambda job: setattr(job.rank, "profiled", False),
}


@pytest.mark.parametrize(
    ("change", "answer"),
    [
        ("requeued", "job 7 was requeued and waits in the queue"),
        ("ended", r"job 7 has ended \(SUCCEEDED"),
        ("failing", r"job 7 is ending \(rank 0 exited with code 3\)"),
        ("cancelled", "cannot record a window: the job is ending: it was cancelled"),
        ("hung", "has ended no step for 45 s, at step 550. It is hung or in a long pause"),
        ("suspended", "has not written to its run folder for 20 s"),
        ("starting", "has not made two steps yet"),
        ("unprofiled", "no rank is being profiled"),
    ],
)
def test_a_job_that_cannot_record_says_why_and_is_not_asked(new_job, change, answer):
    job = new_job()
    CHANGES[change](job)
    job.beat()
    with pytest.raises(RunFailed, match=answer):
        job.client.request(5)
    assert not list(job.attempt.watch.glob("window-*"))


@pytest.mark.parametrize(
    ("change", "answer"),
    [
        ("requeued", "was requeued before window 0 was saved"),
        ("ended", "ended before it recorded window 0"),
        ("hung", "It is hung or in a long pause, so window 0 is not over"),
        ("suspended", "has ended no step for 6. s"),
    ],
)
def test_the_wait_ends_whatever_becomes_of_the_job(new_job, change, answer):
    job = new_job()
    request = (client := job.client).request(5)
    CHANGES[change](job)
    with pytest.raises(RunFailed, match=answer):
        client.wait(request)


def test_a_terminal_is_shown_how_far_the_request_and_the_window_are(new_job, monkeypatch):
    job = new_job()

    def node():
        if list(job.attempt.watch.glob("window-*")):
            CHANGES["requeued"](job)
        job.beat()

    job.clock.meanwhile = node
    monkeypatch.setattr(command, "CaptureClient", lambda *args: CaptureClient(*args, job.clock))
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as screen, open(terminal, "w") as terminal:
        with contextlib.redirect_stderr(terminal):
            assert main(["capture", str(job.run.path)]) == 1
        shown = b""
        while b"was requeued" not in shown:
            shown += screen.read(4096)
    assert b"asking where the job is" in shown and b"window 0: not yet heard of on 1 rank" in shown


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"steps": "1:2", "watch": False}, "watch=false"),
        ({"steps": "all"}, "steps=all"),
        ({"ranks": ""}, "`ranks`"),
    ],
)
def test_a_job_that_was_launched_without_captures(new_job, options, answer):
    with pytest.raises(RunFailed, match=f"was launched with .*{answer}, so no window can be added"):
        new_job(**options).client.request(5)


def test_a_job_of_the_first_release(tmp_path, capsys):
    shutil.copytree(ROOT / "tests/data/runs/format-1", tmp_path / "run")
    assert main(["capture", str(tmp_path / "run")]) == 1
    assert "was launched by a release that takes no captures" in capsys.readouterr().err


@pytest.mark.parametrize("count", [0, -1, 10_001, 2.5, "5", True])
def test_a_bad_count(new_job, count):
    with pytest.raises(BadInput, match=r"count=.*from 1 to 10000"):
        Job(new_job().run.path).capture(count)


def test_status_has_the_rate_the_time_since_the_last_step_and_the_latest_count(new_job, capsys):
    job = new_job()
    job.skew_s, job.stopped_at = int(time.time() - job.clock.now), job.clock.now - 2.5
    job.beat()
    assert main(["status", str(job.run.path)]) == 0
    assert (
        capsys.readouterr().out.splitlines()[1]
        == "at step 975, 10 steps/s (100 ms a step), last step 2.5 s ago"
    )
    main(["status", str(job.run.path), "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert printed["ranks"][0]["steps_seen"] == 975
    assert printed["progress"] == {
        "step": 975,
        "steps_per_s": 10,
        "since_last_step_s": 2.5,
        "silent_hosts": [],
    }


def test_a_silent_host_is_named_and_its_time_runs_on():
    nodes = [
        NodePulse(f"node{n}", at * NS, [RankPulse(n, 5, 5, at * NS, 10**6)]) for n, at in enumerate([99, 40])
    ]
    assert str(progress_of(nodes, 100 * NS)).endswith("last step 60.0 s ago, no word from node1")
