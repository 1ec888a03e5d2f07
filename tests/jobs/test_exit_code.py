"""The job's exit code is the program's, whatever becomes of the run folder or the supervisor."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.needs import ROOT
from tests.support.runs import (
    LIGHT,
    captured,
    count,
    delete_in_use,
    ending_in_slurm,
    held,
    on_each,
    reported_steps,
    run,
    succeeded,
)
from torchx_prof import Profile
from torchx_prof.host.runtime import python_command
from torchx_prof.launch import requests


@pytest.fixture
def nodes_without_our_package(monkeypatch, tmp_path):
    """The batch script and its tasks get a Python that has nothing installed."""
    run(sys.executable, "-m", "venv", "--without-pip", "bare")
    bare = str(tmp_path / "bare/bin/python")
    monkeypatch.setattr(
        requests,
        "python_command",
        lambda *words: python_command(*words) if words else [bare, *python_command()[1:]],
    )
    return [bare, LIGHT[1]]


@pytest.mark.parametrize("step", [0, 5])
def test_a_moved_run_folder_gets_the_whole_profile(cluster, nodes_without_our_package, step):
    job = held(step, command=nodes_without_our_package, out="run")
    os.rename("run", "moved")
    Path("go").touch()
    assert ending_in_slurm(job.id) == "COMPLETED 0:0"
    assert [rank.status for rank in succeeded("moved").ranks] == ["complete"] * 2
    assert captured("moved") == reported_steps("moved") == on_each(2, range(3, 8))
    assert json.loads(Path("moved/attempt-0/end.json").read_text()) == {"exit_code": 0}
    assert not Path("run").exists()


@pytest.mark.parametrize(("fail", "ending"), [("", "COMPLETED 0:0"), ("1:6:3", "FAILED 3:0")])
def test_a_deleted_run_folder_leaves_the_code_to_the_program(
    cluster, nodes_without_our_package, fail, ending
):
    # With a failure, rank 0 is still there for srun to end.
    env = {"FAIL": fail, "RUN": "7:time.sleep(3600)" if fail else ""}
    job = held(5, command=nodes_without_our_package, out="run", env=env)
    delete_in_use("run")
    Path("go").touch()
    assert ending_in_slurm(job.id) == ending
    assert not Path("run").exists()
    log = Path(f"slurm-{job.id}-light-1.err").read_text()
    assert "the run folder cannot be written (it was deleted" in log and "files are kept in" in log


FAULTS = [
    "host.children:ChildProcesses.__init__",
    "node.capture.agent_link:AgentLink.__init__",
    "node.capture.nsys_backend:NsysNodeBackend.__init__",
    "node.capture.capture:Capture.poll",
    "node.capture.capture:Capture.program_ended",
    "node.capture.capture:Capture.close",
    "node.record:RankRecord.save",
    "node.shutdown:ShutdownPolicy.tick",
    "node.shutdown:ShutdownPolicy.leave",
    "node.capture.verdict:judge_rank",
    "node.closing:close_if_last",
    "node.program:Program.await_keeper",
]


@pytest.mark.parametrize("function", FAULTS)
def test_a_fault_in_the_supervisor_costs_only_the_profile(function):
    module, name = function.split(":")
    source = f"""if True:
        import sys
        import torchx_prof.{module} as module
        from torchx_prof.node import handwritten
        module.{name} = lambda *_, **__: 1 / 0
        sys.exit(handwritten.main(*sys.argv[1:]))
    """
    options = json.dumps(Profile(steps="2:5", out="run").to_json())
    env = {**os.environ, "EXIT": "7", "TRAINED": "trained", "PYTHONPATH": str(ROOT)}
    done = run(sys.executable, "-c", source, options, *LIGHT, env=env, code=7)
    assert done.stdout == "out of rank 0\n" and count("trained.*") == 1
    assert "a fault in the supervisor: ZeroDivisionError" in done.stderr and "Traceback" not in done.stderr
