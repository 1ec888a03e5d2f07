from pathlib import Path

import pytest

from tests.support.runs import LIGHT, TRAIN, captured, on_each, seen_by, succeeded, torchx
from torchx_prof import Job

OWN_COMPONENTS = f'''
from torchx import specs

def two_roles(forever: int = 0) -> specs.AppDef:
    """A trainer and a server.

    Args:
        forever: keep both running
    """
    resource = specs.Resource(cpu=2, gpu=0, memMB=8000)
    line = "torchrun --nnodes 1 --nproc-per-node 2 --no-python {" ".join(LIGHT)}"
    env = {{"STEPS": "1000000" if forever else "8"}}
    return specs.AppDef("pair", [
        specs.Role("server", "", entrypoint="sleep", args=["3600" if forever else "0"], resource=resource),
        specs.Role("trainer", "", entrypoint="bash", args=["-c", line], env=env, resource=resource),
    ])

def shell_line() -> specs.AppDef:
    """torchrun behind a shell's own syntax."""
    line = "cd . && torchrun --standalone --nproc-per-node 2 {TRAIN}"
    return specs.AppDef("shell", [specs.Role("node", "", entrypoint="bash", args=["-c", line])])
'''


def wrap(scheduler, component, *words):
    Path("own.py").write_text(OWN_COMPONENTS)
    done = torchx("run", "-s", scheduler, "prof.wrap", "--component", component, "--out=run", *words)
    return done, succeeded("run")


def test_dist_ddp_gets_an_nsys_per_rank_and_a_collector_per_node(cluster, gpus):
    done, status = wrap(
        "slurm", "dist.ddp", "--steps=3:6", "--", "-j", "2x2", "--gpu", "2", "--script", TRAIN
    )
    assert captured("run") == on_each(4, [3, 4, 5])
    assert [rank.metrics_source for rank in status.ranks] == ["nsys", None, "nsys", None]
    assert "stock 2 CPUs and 1024 MB" in done.stderr


def test_a_built_in_that_is_no_launcher(cluster):
    wrap("slurm", "utils.python", "--steps=2:4", "--", "--script", LIGHT[1], "--num_replicas", "2")
    assert captured("run") == on_each(2, [2, 3])


@pytest.mark.parametrize("backend", ["nsys", "torch"])
def test_any_other_launcher_is_profiled_whole_and_split_by_process(cluster, backend):
    wrap("slurm", "own.py:shell_line", "--steps=3:6", "--backend", backend)
    assert captured("run") == {0: [3, 3, 4, 4, 5, 5]}
    ranks = Job("run").report().to_json()["ranks"]
    assert [[step["step"] for step in rank["steps"]] for rank in ranks] == [[3, 4, 5]] * 2


def test_several_roles_with_one_chosen(scheduler, tmp_path, monkeypatch):
    monkeypatch.setenv("SEEN", str(tmp_path))
    _, status = wrap(scheduler, "own.py:two_roles", "--steps=2:4", "--roles=trainer")
    assert [rank.status for rank in status.ranks] == ["not_profiled", "complete", "complete"]
    assert captured("run") == {1: [2, 3], 2: [2, 3]}
    env = seen_by(tmp_path, 1)["env"]
    assert (env["WORLD_SIZE"], env["MASTER_ADDR"]) == ("2", "n2" if scheduler == "slurm" else "localhost")


def test_after_exit_also_ends_the_roles_that_do_not_train(cluster):
    wrap("slurm", "own.py:two_roles", "--steps=2:4", "--roles=trainer", "--after=exit", "--", "--forever=1")
    assert captured("run") == {1: [2, 3], 2: [2, 3]}
