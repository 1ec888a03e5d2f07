import json
import os
from pathlib import Path

import pytest

from tests.needs import ROOT
from tests.support.repository import make_repository
from tests.support.runs import (
    LIGHT,
    TRAIN,
    batch_job,
    captured,
    on_each,
    reported_steps,
    run,
    seen_by,
    succeeded,
    torchx_prof,
)
from torchx_prof import load_report


def only_run():
    (run_dir,) = Path("prof-runs").iterdir()
    return run_dir


@pytest.mark.parametrize("script", ["srun.sbatch", "torchrun.sbatch"])
def test_the_example_batch_scripts(cluster, gpus, script):
    commit = make_repository()
    batch_job(ROOT / "slurm" / script, TRAIN)
    status = succeeded(only_run())
    manifest = json.loads((only_run() / "run.json").read_text())
    assert TRAIN in manifest["command"] and manifest["git"] == {"commit": commit, "dirty": False}
    assert manifest["versions"].keys() >= {"torchx_prof", "python", "torch", "nsys"}
    assert captured(only_run()) == on_each(4, range(10, 15))
    assert sorted(rank.host for rank in status.ranks if rank.metrics_source == "nsys") == ["n1", "n2"]
    assert (only_run() / "report.html").exists()
    assert "to see it again" in next(Path().glob("slurm-*.out")).read_text()


def test_two_torchruns_one_after_the_other_get_a_folder_each():
    for _ in range(2):
        run(
            "torchrun",
            "--nproc-per-node=2",
            "--no-python",
            "torchx-prof",
            "exec",
            "--steps=1:3",
            "--",
            *LIGHT,
        )
    assert [captured(run_dir) for run_dir in Path("prof-runs").iterdir()] == [on_each(2, [1, 2])] * 2


def test_a_restart_by_torchrun_is_a_new_attempt():
    torchrun = ["torchrun", "--standalone", "--max-restarts=1", "--no-python"]
    env = {**os.environ, "FAIL": "0:3:5"}
    run(*torchrun, "torchx-prof", "exec", "--steps=1:6", "--", *LIGHT, env=env, code=1)
    assert captured(only_run(), attempt=0) == captured(only_run(), attempt=1) == {0: [1, 2]}


def test_alone_it_leaves_output_exit_code_and_rank_variables_to_the_program(tmp_path):
    env = {**os.environ, "FAIL": "0:5:17", "SEEN": str(tmp_path)}
    done = torchx_prof("exec", "--steps=1:3", "--", *LIGHT, env=env, code=17)
    assert done.stdout == "out of rank 0\n"
    assert "RANK" not in seen_by(tmp_path, 0)["env"]
    assert captured(only_run()) == {0: [1, 2]}
    again = torchx_prof("exec", "--out", only_run(), "--", *LIGHT, code=2)
    assert "holds another run" in again.stderr and not again.stdout


def test_alone_in_a_batch_script_it_is_one_rank(cluster):
    batch_job("--ntasks=4", f"--wrap=torchx-prof exec --steps=1:3 -- {' '.join(LIGHT)}")
    assert len(succeeded(only_run()).ranks) == 1
    assert captured(only_run()) == {0: [1, 2]}


def test_two_sruns_of_one_job_lose_nothing(cluster):
    srun = f"srun torchx-prof exec --out=run --steps=%s -- {' '.join(LIGHT)}"
    batch_job("--nodes=2", f"--wrap={srun % '1:2'} first; {srun % '4:5'} wandb.key=hunter2")
    assert [captured("run", attempt) for attempt in (0, 1)] == [on_each(2, [1]), on_each(2, [4])]
    commands = [load_report("run", attempt=attempt).facts["command"] for attempt in (0, 1)]
    assert [command.split()[-1] for command in commands] == ["first", "'wandb.key=***'"]


def test_runs_of_three_sizes_with_one_out_get_a_folder_each(cluster):
    lines = (
        f"srun -n{size} torchx-prof exec --out=run --steps={size}:5 -- {' '.join(LIGHT)}"
        for size in (1, 2, 3)
    )
    job = batch_job("--ntasks=3", f"--wrap={'; '.join(lines)}")
    for size, name in enumerate(["run", f"run-{job}", f"run-{job}-2"], 1):
        assert reported_steps(name) == captured(name) == on_each(size, range(size, 5))
        assert [path.name for path in Path(name).glob("attempt-*")] == ["attempt-0"]


def test_two_sruns_side_by_side_do_not_share_an_attempt(cluster):
    """The first has its rank 0 in before the second starts, and its rank 1 only after."""
    Path("late.sh").write_text(
        '[ "$SLURM_PROCID" = 0 ] || until [ -e second.done ]; do sleep 0.1; done; exec "$@"'
    )
    rank = f"torchx-prof exec --out=run --steps=%s -- {' '.join(LIGHT)}"
    script = f"""srun --overlap sh late.sh {rank % "1:2"} &
        until [ -e run/attempt-0/status/rank0.json ]; do sleep 0.1; done
        srun --overlap {rank % "4:5"}; touch second.done; wait"""
    batch_job("--nodes=2", f"--wrap={script}")
    assert [captured("run", attempt) for attempt in (0, 1)] == [on_each(2, [1]), on_each(2, [4])]
