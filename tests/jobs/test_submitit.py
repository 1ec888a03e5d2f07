import os
import pickle
import shlex
import sys
import time
from pathlib import Path

import cloudpickle
import pytest
import submitit

import torchx_prof
from tests.needs import ROOT
from tests.support.cluster import eventually
from tests.support.repository import make_repository
from tests.support.runs import captured, ending_in_slurm, on_each, run, succeeded
from torchx_prof import AutoExecutor, BadInput, Job, Profile, RunFailed, submit

# As for a function in a notebook: the job cannot import this module.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


def train(scale, offset=0, failing=None):
    rank = submitit.JobEnvironment().global_rank
    for step in range(6):
        if (rank, step) == (failing, 3):
            raise KeyError("no such batch")
        time.sleep(0.01)
        torchx_prof.step()
    return rank * scale + offset


def train_ddp():
    import torch

    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return int(os.environ["WORLD_SIZE"])


class Resumable:
    def __call__(self, resumed=False):
        for step in range(8):
            if step == 4 and not resumed:
                Path(f"waiting.{submitit.JobEnvironment().global_rank}").touch()
                time.sleep(3600)
            torchx_prof.step()
        return "resumed"

    def checkpoint(self, resumed=False):
        return submitit.helpers.DelayedSubmission(self, resumed=True)


def test_a_callable_runs_on_every_rank(scheduler, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "sweep.py", "--api-key=hunter2"])
    shape = {"nodes": 2, "ranks_per_node": 2, "scheduler": scheduler}
    job = submit(train, args=(10,), kwargs={"offset": 1}, profile=Profile(steps="2:5"), **shape)
    assert job.results() == [1, 11, 21, 31]
    assert captured(job.run_dir) == on_each(4, [2, 3, 4])
    assert Job(job.run_dir).results() == [1, 11, 21, 31]
    assert job.report().facts["command"] == "python sweep.py '--api-key=***'"


def test_a_callables_exception_reaches_the_caller(scheduler):
    profile = Profile(steps="1:5")
    job = submit(train, args=(1, 0, 1), ranks_per_node=2, profile=profile, scheduler=scheduler)
    with pytest.raises(RunFailed, match=r"(?s)rank 1 raised.*KeyError: 'no such batch'"):
        job.results()
    assert captured(job.run_dir)[1] == [1, 2]


def test_a_callable_that_cannot_travel_is_refused():
    with pytest.raises(BadInput, match="cannot be pickled"):
        submit(train, args=((step for step in range(3)),), scheduler="local_cwd")
    assert not Path("prof-runs").exists()


@pytest.fixture
def executor(scheduler, monkeypatch):
    monkeypatch.setattr(
        sys, "orig_argv", ["python", "sweep.py", "--note=it's $5, 100%", "--token", "hunter2"]
    )
    executor = AutoExecutor(
        "logs", "slurm" if scheduler == "slurm" else "local", profile=Profile(steps="2:5")
    )
    executor.update_parameters(timeout_min=20, tasks_per_node=2, mem_gb=8)
    return executor


def test_the_executor_submits(executor):
    commit = make_repository()
    job = executor.submit(train_ddp)
    assert isinstance(job, submitit.Job)
    succeeded(job.profiled())
    assert job.results() == [2, 2]
    assert captured(job.run_dir) == on_each(2, [2, 3, 4])
    report = job.profiled().report()
    assert shlex.split(report.facts["command"]) == [*sys.orig_argv[:-1], "***"]
    assert (report.name, report.facts["commit"]) == ("sweep", commit[:7])
    assert report.facts.keys() >= {"torch", "nsys"}
    if executor.cluster == "slurm":
        assert pickle.loads(pickle.dumps(job)).profiled().run_dir == job.run_dir


def test_each_task_of_an_array_has_its_own_run_folder(executor):
    jobs = executor.map_array(train, [10, 20])
    assert len({job.run_dir for job in jobs}) == 2
    for job, scale in zip(jobs, (10, 20), strict=True):
        succeeded(job.profiled())
        assert job.results() == [0, scale]
        assert captured(job.run_dir) == on_each(2, [2, 3, 4])


@pytest.mark.parametrize("route", ["executor", "submit"])
def test_checkpoint_and_requeue_keep_the_report(cluster, route):
    profile = Profile(steps="2:6")
    if route == "executor":
        executor = AutoExecutor("logs", "slurm", profile=profile)
        executor.update_parameters(timeout_min=60, nodes=2, mem_gb=8)
        theirs = executor.submit(Resumable())
        job = theirs.profiled()
    else:
        theirs = job = submit(Resumable(), nodes=2, profile=profile)
    eventually(lambda: len(list(Path().glob("waiting.*"))) == 2)
    run("scancel", "--signal=USR2", job.id)
    assert succeeded(job).attempt == 1
    assert theirs.results() == ["resumed"] * 2
    assert captured(job.run_dir, attempt=0) == on_each(2, [2, 3])
    assert captured(job.run_dir, attempt=1) == on_each(2, [2, 3, 4, 5])


def test_the_hydra_launcher(cluster):
    prefix = "+hydra.launcher.srun_args=[torchx-prof,exec,--steps,'3:6',--]"
    run(
        sys.executable,
        ROOT / "examples/hydra_sweep.py",
        "-m",
        "+lr=0.1,0.2",
        "hydra/launcher=submitit_slurm",
        prefix,
    )
    run_dirs = sorted(Path("prof-runs").iterdir())
    assert len(run_dirs) == 2
    for run_dir in run_dirs:
        succeeded(run_dir)
        assert captured(run_dir) == {0: [3, 4, 5]}


def test_submitits_distributed_environment_can_be_exported_in_a_callable(scheduler):
    job = submit(train_ddp, nodes=2, profile=Profile(steps="2:5"), scheduler=scheduler)
    assert job.results() == [2, 2]
    assert captured(job.run_dir) == on_each(2, [2, 3, 4])


def tidy_up(how):
    for _ in range(3):
        torchx_prof.step()
    os.system(how)
    return "done"


def test_a_callable_outlives_its_run_folder(cluster):
    for name, how in (("moved", "mv moved there"), ("deleted", "until rm -rf deleted; do :; done")):
        job_id = submit(tidy_up, args=(how,), profile=Profile(out=name), sbatch_args="--hold").id
        run("scontrol", "release", job_id)
        assert ending_in_slurm(job_id) == "COMPLETED 0:0"
    assert Job("there").results() == ["done"]
    assert not Path("moved").exists() and not Path("deleted").exists()
