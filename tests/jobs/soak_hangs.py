"""Each fault in a job of its own, which never recovers and is ended by `on_hang=cancel`. Run it by name."""

from pathlib import Path

import pytest

from tests.jobs.test_hangs import CAUSES, assert_names, hanging
from tests.support.runs import BIN, WAIT_S

FAULTS = ["absent:2:-1", "sleep:0:9", "gil:1:9", "loader:3:9", "stop:0:9", "skip:1:9"]


@pytest.mark.parametrize("backend", ["nsys", "torch"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_named_and_the_job_cancelled(cluster, fault, backend):
    job = hanging(fault, backend=backend, hang_timeout=10, on_hang="cancel")
    assert job.wait(WAIT_S).state == "CANCELLED"
    assert_names(job, job.report().hang, fault)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_same_under_torchrun(cluster, fault):
    flags = "--nnodes=2 --node-rank=$RANK --master-addr=$MASTER_ADDR --master-port=$MASTER_PORT"
    Path("launch.sh").write_text(f'{BIN}/torchrun {flags} --nproc-per-node=2 "$@"')
    job = hanging(fault, ranks=1, launcher=("sh", "launch.sh"), hang_timeout=10, on_hang="cancel")
    assert job.wait(WAIT_S).state == "CANCELLED"
    name, rank, _ = fault.split(":")
    hang = job.report().hang
    assert (hang.ranks, hang.kind, hang.source) == ([int(rank)], *CAUSES[name]), hang.text


@pytest.mark.parametrize("backend", ["nsys", "torch"])
def test_a_rank_that_leaves_early_is_named_and_not_its_victims(cluster, backend):
    job = hanging("leave:2:9", backend=backend)
    assert job.wait(WAIT_S).state == "FAILED"
    assert job.report().findings[0].ranks == [2], job.report().verdict
