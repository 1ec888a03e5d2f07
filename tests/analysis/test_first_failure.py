"""Which rank's end a report leads with, where no rank has raised an error of its own."""

from torchx_prof.analysis.findings.endings import failure_finding, first_failure
from torchx_prof.rundir.crash import Crash, HostMemory
from torchx_prof.rundir.status import RankStatus

LOST_PEER = Crash(50, exception="RuntimeError", message="Connection closed by peer [10.0.0.2]:1")


def ended(rank, code, crash=None, ended_ns=60, steps_seen=9):
    return RankStatus(rank, f"n{rank}", exit_code=code, crash=crash, ended_ns=ended_ns, steps_seen=steps_seen)


def test_a_rank_that_left_early_with_0_is_the_cause_of_its_peers_errors():
    failure = first_failure([ended(0, 1, LOST_PEER), ended(1, 0, ended_ns=40)], [])
    assert failure.text == "Rank 1 on n1 exited with code 0 while other ranks still needed it."


def test_a_rank_that_ended_later_or_never_trained_is_not():
    for bystander in (ended(1, 0, ended_ns=70), ended(1, 0, ended_ns=40, steps_seen=0)):
        assert failure_finding(first_failure([ended(0, 1, LOST_PEER), bystander], [])).ranks == []


def test_a_rank_that_was_killed_with_its_supervisor_shows_the_step_logs_readings():
    gone = ended(1, None, Crash(0, memory=HostMemory(4 << 30, [3 << 30, 4 << 30])))
    failure = first_failure([ended(0, 1, LOST_PEER)], [gone])
    assert failure.rank == 1 and "3.0 GiB, 4.0 GiB, against the job's limit of 4.0 GiB" in failure.text
    assert first_failure([ended(0, 1, Crash(50, exception="KeyError"))], [gone]).rank == 0
    assert first_failure([], [gone, ended(2, None)]) is None


def test_nccls_own_out_of_memory_error_is_no_peers_fault():
    own = Crash(60, exception="DistBackendError", message="NCCL error: Cuda failure 2 'out of memory'")
    assert first_failure([ended(0, 1, LOST_PEER), ended(1, 1, own)], []).rank == 1
