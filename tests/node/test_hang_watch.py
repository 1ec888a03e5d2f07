"""A rank's hang watch and its post-mortem, on a clock that the test moves."""

import signal

import pytest

from tests.node.simulation import SimulatedRank
from torchx_prof import load_report, protocol
from torchx_prof.host.memory import JobCgroup
from torchx_prof.rundir import hangs, outcome, pulse, stack_answers, stack_request
from torchx_prof.rundir.crash import Allocator, Crash
from torchx_prof.rundir.hangs import Hang, HangRecord
from torchx_prof.rundir.step_log import USUAL, Batch


@pytest.fixture
def make(tmp_path):
    ranks = []

    def make_rank(**options):
        ranks.append(SimulatedRank(tmp_path, steps="none", **options))
        return ranks[-1]

    yield make_rank
    for rank in ranks:
        rank.program.returncode = rank.program.returncode or 0
        rank.finish()


def step(rank, count=1, step_s=0.1, ago_s=0.0):
    first = rank.capture.agents.steps_seen
    batch = Batch(0, "p", first + 1, rows=[[first, count, USUAL, int(count * step_s * 1e6)]])
    rank.program.agents[0].channel.send(protocol.Logged(batch, int(ago_s * 1e6)))
    rank.poll()


def first_inquiry_s(rank):
    return rank.seconds_until(lambda: rank.hang_tools.orders, limit_s=2000)


def declare_hung(rank):
    first_inquiry_s(rank)
    request = stack_request.post(rank.attempt.watch, "hang", 0)
    rank.wait(5)
    rank.hang_tools.inquiries[-1].end(request)
    return request


def resumed(rank):
    rank.wait(4)
    return pulse.read_pulses(rank.attempt.watch)[0].ranks[0].resumed


@pytest.mark.parametrize(
    ("step_s", "collective_timeout_s", "after_s", "limit_s"),
    [(None, None, 60, 60), (0.1, 600, 60, 60), (20, 600, 200, 200), (0.1, 90, 45, 60), (20, 180, 135, 200)],
)
def test_evidence_is_due_after_the_timeout_and_ten_steps_but_before_torch_ends_the_job(
    make, step_s, collective_timeout_s, after_s, limit_s
):
    rank = make(hang_timeout=60)
    if step_s:
        rank.program.agents[0].channel.send(protocol.CollectiveTimeout(collective_timeout_s))
        step(rank, 5, step_s)
    assert first_inquiry_s(rank) == pytest.approx(after_s, abs=1)
    assert rank.hang_tools.orders[0].limit_s == limit_s


def test_one_pause_that_was_not_marked_as_long_does_not_raise_the_limit(make):
    step(rank := make(hang_timeout=10), count=3)
    step(rank, step_s=12)
    assert first_inquiry_s(rank) == pytest.approx(10, abs=1)


def test_a_job_that_steps_is_never_asked(make):
    rank = make(hang_timeout=5)
    for _ in range(30):
        step(rank)
        rank.wait(4)
    assert rank.hang_tools.orders == []


def test_with_0_it_is_off_and_stacks_are_still_answered(make):
    rank = make(hang_timeout=0)
    rank.wait(30)
    request = stack_request.post(rank.attempt.watch, "stacks")
    (evidence,) = stack_answers.gather(rank.attempt, request, rank.wait, rank.clock.monotonic)
    assert evidence.stack == ["train.py:1 in <module>"] and rank.hang_tools.orders == []


def test_time_spent_suspended_is_no_stall(make):
    step(rank := make(hang_timeout=60))
    rank.clock.now += 3600
    step(rank, ago_s=3600)
    assert first_inquiry_s(rank) > 55


def test_the_cause_is_looked_at_again_ever_more_rarely(make):
    rank = make(hang_timeout=10)
    while len(rank.hang_tools.orders) < 7:
        rank.poll()
        for inquiry in rank.hang_tools.inquiries:
            inquiry.end(None)
    assert [order.idle_s for order in rank.hang_tools.orders] == [10, 15, 22, 33, 50, 76, 114]


def test_a_rank_leaves_the_inquiry_to_another_that_asks_and_takes_over_once_that_falls_silent(make):
    rank = make(hang_timeout=60)
    rank.wait(50)
    stack_request.post(rank.attempt.watch, "hang", asker=5)
    assert 60 < first_inquiry_s(rank) < 120


def test_only_a_step_after_the_evidence_makes_it_a_pause(make):
    step(rank := make(hang_timeout=20))
    request = declare_hung(rank)
    step(rank, ago_s=24)
    assert resumed(rank) == 0 and rank.hang_tools.pauses == []
    step(rank)
    assert resumed(rank) == request and rank.hang_tools.pauses == [(request, pytest.approx(29, abs=1))]


def test_a_pause_is_recorded_though_the_job_ends_before_its_inquiry_has(make):
    step(rank := make(hang_timeout=20))
    request = declare_hung(rank)
    rank.hang_tools.inquiries[-1].done = False
    step(rank)
    rank.exit(0)
    rank.finish()
    assert [number for number, _ in rank.hang_tools.pauses] == [request]


def test_a_step_that_a_cancel_lets_through_is_no_pause(make):
    step(rank := make(hang_timeout=20))
    declare_hung(rank)
    step(rank)
    rank.signal(signal.SIGTERM)
    rank.finish()
    assert pulse.read_pulses(rank.attempt.watch)[0].ranks[0].resumed == 0 and rank.hang_tools.pauses == []


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_stall_after_the_last_step_is_a_pause_if_the_job_then_finishes(make, cancelled):
    step(rank := make(hang_timeout=20))
    record = HangRecord(declare_hung(rank), 0, 20, Hang(1, [0], "The job hangs.", [], cause="rank 0 saves"))
    hangs.save(rank.attempt, record, [])
    assert load_report(rank.attempt.run.path).verdict == "The job hangs."
    if cancelled:
        rank.program.pass_on = lambda *_: None
        rank.signal(signal.SIGTERM)
    rank.exit(0)
    rank.finish()
    report = load_report(rank.attempt.run.path)
    assert (report.hang is not None, len(report.pauses)) == (cancelled, not cancelled)


def test_a_rank_that_does_not_answer_is_silent(make):
    (rank := make()).wait(5)
    request = stack_request.post(rank.attempt.watch, "stacks")
    (evidence,) = stack_answers.gather(rank.attempt, request, rank.clock.sleep, rank.clock.monotonic)
    assert (evidence.rank, evidence.state, evidence.host) == (0, "silent", rank.status.host)


def die(rank, *crashes, code=1):
    for crash in crashes:
        rank.program.agents[0].channel.send(protocol.Crashed(crash))
    rank.exit(code)
    rank.finish()
    return load_report(rank.attempt.run.path)


def test_of_a_launchers_processes_the_cause_leads_though_a_victim_was_quicker(make):
    now_ns = (rank := make()).clock.time_ns()
    report = die(
        rank,
        Crash(now_ns - 9, pid=90, exception="ImportError"),
        Crash(now_ns, 2, 92, exception="RuntimeError", message="Connection closed by peer [10.0.0.1]:1"),
        Crash(now_ns + 1, 3, 93, exception="KeyError", source="train.py:3 in f"),
        Crash(now_ns + 2, pid=1, exception="ChildFailedError"),
    )
    assert (report.failure.rank, report.failure.exception) == (3, "KeyError")
    assert report.findings[0].where.source == "train.py:3 in f"


def test_a_victim_alone_is_not_blamed(make):
    rank = make()
    report = die(rank, Crash(rank.clock.time_ns(), pid=1, exception="DistStoreError", message="Timed out"))
    assert report.findings[0].ranks == [] and "the first to lose a peer" in report.verdict


def test_a_failure_of_its_own_replaces_an_earlier_one_that_only_lost_a_peer(make):
    rank = make()
    outcome.record_failure(rank.attempt, outcome.Failure(1, 1, 0, "rank 1 lost a peer", False, True))
    die(rank, code=-signal.SIGSEGV)
    assert outcome.first_failure(rank.attempt).cause == "rank 0 was killed by SIGSEGV"


def test_out_of_memory_shows_the_figures_and_keeps_the_snapshot(make):
    rank = make()
    (snapshot := rank.scratch.path / "oom.1.pickle").write_bytes(b"blocks")
    allocator = Allocator(1, 50 << 30, 78 << 30, 75 << 30, 80 << 30, 2, str(snapshot))
    message = "CUDA out of memory. Tried to allocate 4.00 GiB. GPU 1 has a total capacity of 80 GiB"
    report = die(
        rank, Crash(rank.clock.time_ns(), None, 1, 7, "OutOfMemoryError", message, allocator=allocator)
    )
    assert report.verdict.endswith(
        "in step 7, with OutOfMemoryError: CUDA out of memory. Tried to allocate 4.00 GiB. "
        "GPU 1 had 50.0 GiB allocated and 78.0 GiB reserved, of 80.0 GiB."
    )
    assert (rank.attempt.run.path / report.failure.allocator.snapshot).read_bytes() == b"blocks"
    assert "expandable_segments" in report.findings[0].advice


@pytest.mark.parametrize("cancelled", [True, False])
def test_a_job_that_ends_well_or_is_cancelled_has_no_failure(make, cancelled):
    step(rank := make())
    rank.signal(signal.SIGTERM) if cancelled else rank.exit(0)
    assert rank.finish().crash is None and load_report(rank.attempt.run.path).failure is None


def test_the_jobs_memory_and_kills_come_from_the_cgroup_that_has_the_limit(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/task\n",
        "sys/fs/cgroup/job/task/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "4096\n",
        "sys/fs/cgroup/job/memory.stat": "anon 3000\nfile 900\nshmem 100\n",
        "sys/fs/cgroup/job/memory.events": "oom 3\noom_kill 1\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (JobCgroup(tmp_path).used_bytes(), JobCgroup(tmp_path).oom_kills()) == (3100, 1)
