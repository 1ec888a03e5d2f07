"""Which processes get the agent, and what a fault in it costs."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.agent.harness import exactly, make_home, program, read_kineto
from torchx_prof.agent.config import CONFIG_VARIABLE, AgentConfig


def test_children_stay_out_and_the_users_sitecustomize_runs(start, tmp_path, backend, short_tmpdir):
    own = tmp_path / "own"
    own.mkdir()
    (own / "sitecustomize.py").write_text("mine = True")
    source = program(f"""
        import multiprocessing, subprocess, sitecustomize
        assert sitecustomize.mine

        def in_fork():
            import _signal
            assert _signal.getsignal(signal.SIGTERM) == 0 and not model[0]._forward_hooks
            train(9)

        def before(i):
            if i == 2:
                assert os.environ["PYTHONPATH"] == {str(own)!r}
                assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4
                child = multiprocessing.get_context("fork").Process(target=in_fork)
                child.start()
                child.join()
                assert child.exitcode == 0
                check = "import sys; assert 'torchx_prof' not in sys.modules"
                subprocess.run([sys.executable, "-c", check], check=True)

        train(5, before)
    """)
    rank = start(
        source, steps="2:4", layers="0", env={"PYTHONPATH": str(own), **short_tmpdir}, **backend
    ).wait()
    assert rank.traces()[0].work == exactly(2, 3)
    assert len({event["pid"] for event in rank.events}) == 1


@pytest.mark.parametrize("steps", ["0:2", "1:3"])
def test_spawned_loaders_of_a_program_with_its_own_steps_stay_out(start, nsys, steps, short_tmpdir):
    source = """
        import torch
        import torchx_prof

        if __name__ == "__main__":
            for _ in torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="spawn"):
                torchx_prof.step()
    """
    rank = start(source, steps=steps, nsys=nsys, env=short_tmpdir).wait()
    assert len(rank.sent("loaded")) == 1 and rank.sent("note") == []
    assert rank.traces()[0].steps == list(range(*map(int, steps.split(":"))))


def test_start_up_loads_only_the_standard_library_from_a_zip(tmp_path):
    home = make_home(tmp_path / "home")
    archive = shutil.make_archive(tmp_path / "agent", "zip", shutil.copytree(home, tmp_path / "copy"))
    config = json.dumps(AgentConfig(str(tmp_path))._asdict())
    check = """
import importlib, pkgutil, site, sys
site.execsitecustomize()
import torchx_prof.agent as agent
assert agent.startup.process is not None and ".zip" in agent.__file__
for module in pkgutil.walk_packages(agent.__path__, "torchx_prof.agent."):
    importlib.import_module(module.name)
print(sorted({name.split(".")[0] for name in sys.modules} - sys.stdlib_module_names))
"""
    env = {"PYTHONPATH": archive, CONFIG_VARIABLE: config}
    result = subprocess.run([sys.executable, "-S", "-c", check], env=env, cwd=tmp_path, capture_output=True)
    assert result.stdout == b"['__main__', 'sitecustomize', 'torchx_prof']\n", result.stderr


@pytest.mark.parametrize("known", [True, False])
def test_under_a_launcher_each_training_process_records_the_window(start, backend, known):
    source = program("""
        import itertools
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def worker(rank):
            global model
            os.environ["LOCAL_RANK"] = str(rank)
            join_process_group(rank, 2)
            model = torch.nn.parallel.DistributedDataParallel(model)
            # Each process in turn is the first to reach a window.
            late = lambda *_: time.sleep(0.3) if (next(updates), rank) in ((1, 1), (5, 0)) else None
            updates = itertools.count()
            register_optimizer_step_post_hook(late)
            train(8)
            torch.distributed.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(worker, nprocs=2)
    """)
    rank = start(source, steps="2:4,6:7", launcher=known, log_averages=True, **backend).wait()
    assert sorted(rank.sent("opened", "rank")) == [0, 0, 1, 1]
    found = sorted((part.work for trace in rank.traces() for part in trace.by_process()), key=min)
    assert found == [exactly(2, 3)] * 2 + [exactly(6)] * 2
    if not backend:
        assert sorted(read_kineto(path)["distributedInfo"]["rank"] for path in rank.files("trace")) == [
            0,
            0,
            1,
            1,
        ]
        assert rank.log.count("top operators by CPU time") == 2


def assert_one_fault(rank, reason, steps):
    (fault,) = rank.sent("fault", "text")
    assert reason in fault
    assert rank.log.count("torchx-prof:") == rank.log.count("profiling is off, and training goes on") == 1
    assert rank.sent("exit", "steps") == [steps]


def test_nsys_backend_without_nsys_is_a_fault_and_training_goes_on(start):
    rank = start(program("train(5)"), backend="nsys", steps="2:4").wait(fault=True)
    assert_one_fault(rank, "not under nsys", steps=5)


def test_trace_that_does_not_fit_on_the_disk_is_a_fault_and_is_not_announced(start):
    source = program("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
        train(9)
    """)
    rank = start(source, steps="2:4,6:7").wait(fault=True)
    assert_one_fault(rank, "is there space in", steps=9)
    assert rank.sent("file") == []
    assert rank.sent("closed", "window") == [0]
    assert not [name for name in os.listdir(rank.scratch) if name.startswith("window")]


def test_fault_in_a_probe_keeps_the_finished_steps(start, backend):
    source = program("""
        from torchx_prof.agent.probes.moments import MomentStore

        def out_of_memory(*args):
            raise MemoryError("no room for statistics")

        train(9, lambda i: i == 3 and setattr(MomentStore, "add", out_of_memory))
        assert not model[0]._forward_hooks
    """)
    rank = start(source, steps="2:6", layers="0", tensor_stats=["max"], **backend).wait(fault=True)
    assert_one_fault(rank, "no room for statistics", steps=9)
    assert rank.traces()[0].work == exactly(2, 3)
