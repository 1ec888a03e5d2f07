"""A shell script that starts the ranks, which its name does not tell."""

import sys
from pathlib import Path

import pytest

from tests.needs import ROOT
from tests.support.cluster import eventually
from tests.support.runs import (
    LIGHT,
    PROGRAMS,
    TRAIN,
    WAIT_S,
    captured,
    count,
    on_each,
    reported_steps,
    run,
    succeeded,
    torchx,
)
from torchx_prof import Job, Profile, submit

SCRIPTS = ROOT / "examples" / "launch"
# Like real ranks, these meet in their first step, so none is still starting when the window opens.
WORK = """if True:
    import glob, os, time, torchx_prof
    rank = os.environ["RANK"]
    for step in range(6):
        with torchx_prof.range(f"rank {rank}"):
            pass
        torchx_prof.step()
        if step == 0:
            exec(os.environ.get("RUN", ""))
            open(f"met.{rank}", "w").close()
            while len(glob.glob("met.*")) < int(os.environ["WORLD_SIZE"]):
                time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def environment_to_activate(as_a_user):
    Path(".venv").symlink_to(sys.prefix)


@pytest.mark.parametrize(
    ("launcher", "nodes", "backend"),
    [
        ("torchrun", 2, "nsys"),
        ("torchrun", 1, "torch"),
        *((launcher, nodes, "nsys") for launcher in ("accelerate", "deepspeed") for nodes in (1, 2)),
    ],
)
def test_every_rank_has_exactly_the_steps_asked_for(cluster, launcher, nodes, backend):
    shape = ["-j", "2x1"] if nodes == 2 else []
    options = [*shape, "--steps=3:6,9:11", "--out=run", "--backend", backend]
    torchx("run", "-s", "slurm", "prof.component", *options, "--", "bash", SCRIPTS / f"{launcher}.sh", TRAIN)
    assert [rank.status for rank in succeeded("run").ranks] == ["complete"] * nodes
    assert captured("run") == on_each(nodes, [3, 3, 4, 4, 5, 5])
    assert reported_steps("run") == on_each(2 * nodes, [3, 4, 5, 9, 10])


def test_ranks_keep_their_numbers_when_the_launcher_reorders_the_nodes(cluster):
    Path("work.py").write_text(WORK)
    Path("launch.sh").write_text(
        "first=$((2 - 2 * RANK)); export WORLD_SIZE=4\n"
        "RANK=$((first + 1)) python work.py & RANK=$first python work.py; wait"
    )
    job = submit(["bash", "launch.sh"], nodes=2, profile=Profile(steps="2:4"))
    succeeded(job)
    ranks = job.report().to_json()["ranks"]
    assert [(rank["rank"], rank["host"], rank["averages"]["ranges"][0]["name"]) for rank in ranks] == [
        (number, host, f"rank {number}") for number, host in enumerate(["n2", "n2", "n1", "n1"])
    ]


def test_a_process_that_nsys_did_not_record_is_not_hidden_by_its_peer():
    Path("work.py").write_text(WORK)
    unmarked = "from torchx_prof.agent.startup import process as p; "
    unmarked += "p.agent.recorder.backend.begin_step = lambda step: None"
    script = f"export WORLD_SIZE=2; RANK=0 python work.py & RANK=1 RUN='{unmarked}' python work.py; wait"
    job = submit(["bash", "-c", script], profile=Profile(steps="2:4"), scheduler="local_cwd")
    (rank,) = succeeded(job).ranks
    assert rank.status == "partial" and "only 1 of the 2 processes that trained" in rank.reason


def test_a_script_that_only_wraps_the_trainer_is_one_rank(cluster):
    Path("wrap.sh").write_text(f"{' '.join(LIGHT)}\necho finished")
    job = submit(["bash", "wrap.sh"], nodes=2, ranks_per_node=2, profile=Profile(steps="2:4"))
    assert [rank.launched_ranks for rank in succeeded(job).ranks] == [{}] * 4
    assert captured(job.run_dir) == reported_steps(job.run_dir) == on_each(4, [2, 3])


@pytest.mark.parametrize("fault", ["pause", "deadlock"])
def test_a_cancel_keeps_the_finished_steps_of_a_scripts_ranks(cluster, fault):
    command = ["bash", SCRIPTS / "torchrun.sh", PROGRAMS / "faulty.py", fault]
    job = submit(command, profile=Profile(steps="3:8"))
    eventually(lambda: count("reached.*") == 2 or job.status().ended)
    job.cancel()
    assert job.wait(WAIT_S).state == "CANCELLED"
    assert reported_steps(job.run_dir) == on_each(2, [3, 4])
    assert cluster.leftovers() == {}


def test_exec_does_not_take_pyxiss_rank_for_torchruns(cluster):
    """pyxis gives each task of an NGC image these variables."""
    pyxis = 'export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS; exec "$@"'
    rank = ["torchx-prof", "exec", "--steps=3:6", "--out=run", "--", "bash", SCRIPTS / "torchrun.sh", TRAIN]
    run("srun", "--nodes=2", "sh", "-c", pyxis, "sh", *rank)
    assert [rank.status for rank in Job("run").status().ranks] == ["complete"] * 2
    assert reported_steps("run") == on_each(4, [3, 4, 5])
