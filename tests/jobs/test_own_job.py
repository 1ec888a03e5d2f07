"""Runs never mix, and we touch only our own job."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.cluster import eventually
from tests.support.runs import (
    LIGHT,
    WAIT_S,
    captured,
    delete_in_use,
    ending_in_slurm,
    held,
    on_each,
    run,
    succeeded,
)
from torchx_prof import BadInput, Job, Profile, RunFailed, submit


def state_of(job_id):
    return run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}").stdout.strip()


@pytest.mark.parametrize("record", ["finished", "finished, from 0.1.0", "cut off"])
def test_another_job_with_the_same_id_is_left_alone(cluster, record):
    job = submit(LIGHT, profile=Profile(steps="1:3", out="run"))
    succeeded(job)
    other = run("sbatch", "--parsable", "--wrap=sleep 600").stdout.strip()
    eventually(lambda: state_of(other) == "RUNNING")
    # As when Slurm's ids have come round again.
    stored = json.loads(Path("run/job.json").read_text()) | {"id": other}
    if record == "cut off":
        Path("run/attempt-0/end.json").unlink()
    elif record != "finished":
        stored.pop("submission", None)
    Path("run/job.json").write_text(json.dumps(stored))

    Job("run").cancel()
    assert state_of(other) == "RUNNING"
    state = "FAILED" if record == "cut off" else "SUCCEEDED"
    assert Job("run").status().state == Job("run").wait(WAIT_S).state == state
    if record == "finished":
        run("scancel", other)
        eventually(lambda: "CANCELLED" in run("sacct", "--noheader", f"--jobs={other}").stdout)
        assert Job("run").status().state == state


@pytest.mark.parametrize("deleted", ["run", "run/*"])
def test_an_old_job_does_not_write_into_the_run_that_took_its_place(scheduler, deleted):
    old = held(5, out="run", scheduler=scheduler, env={"FAIL": "1:9:3"})
    delete_in_use(deleted)
    new = submit(LIGHT, nodes=2, profile=Profile(steps="1:3", out="run"), scheduler=scheduler)
    succeeded(new)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    Path("go").touch()
    if scheduler == "slurm":
        assert ending_in_slurm(old.id) == "FAILED 3:0"
    else:
        eventually(lambda: not old._supervisors(None))
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before
    assert captured("run") == on_each(2, [1, 2])
    with pytest.raises(RunFailed, match="no longer in"):
        old.status()


def test_a_handle_whose_folder_was_replaced_cancels_its_own_job(cluster):
    options = {"profile": Profile(out="run"), "sbatch_args": "--hold"}
    old = submit(LIGHT, **options)
    shutil.rmtree("run")
    new = submit(LIGHT, **options)
    old.cancel()
    assert (state_of(old.id), state_of(new.id)) == ("CANCELLED", "PENDING")
    assert [rank.status for rank in new.status().ranks] == ["pending"]


def test_what_is_left_of_a_run_is_not_taken_for_a_new_folder():
    Path("run/attempt-0").mkdir(parents=True)
    with pytest.raises(BadInput, match="holds another run"):
        submit(LIGHT, profile=Profile(out="run"), scheduler="local_cwd")
