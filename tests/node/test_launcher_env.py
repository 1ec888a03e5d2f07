import os

import pytest

from torchx_prof import BadInput
from torchx_prof.node.entry.launcher_env import first_host, read_launch_info


@pytest.mark.parametrize(
    ("nodelist", "host"),
    [("n1", "n1"), ("gpu[07-09,12],cpu1", "gpu07"), ("a,b[1-2]", "a"), ("r[1,3]n[01-04]-ib", "r1n01-ib")],
)
def test_first_host(nodelist, host):
    assert first_host(nodelist) == host


def test_torchruns_of_several_nodes_agree_without_slurm():
    job = {"WORLD_SIZE": "4", "GROUP_WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "1"}
    first, last = (
        read_launch_info(job | {"RANK": rank, "GROUP_RANK": node}) for rank, node in (("0", "0"), ("3", "1"))
    )
    assert first.job_id == last.job_id != read_launch_info(job | {"RANK": "0", "MASTER_PORT": "2"}).job_id


def test_a_variable_that_is_no_number_is_named():
    with pytest.raises(BadInput, match="RANK='x'"):
        read_launch_info({"RANK": "x", "WORLD_SIZE": "2"})


STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "1"}


@pytest.mark.parametrize(
    ("variables", "started_by"),
    [
        ({"WORLD_SIZE": "2"}, "srun"),
        ({"WORLD_SIZE": "16", "SLURM_TASK_PID": str(os.getpid())}, "srun"),
        ({"WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}, "torchrun"),
        ({"WORLD_SIZE": "16"}, "torchrun"),
    ],
)
def test_a_rank_from_pyxis_is_not_torchruns(variables, started_by):
    assert read_launch_info(STEP | {"RANK": "1", "LOCAL_RANK": "0"} | variables).started_by == started_by
