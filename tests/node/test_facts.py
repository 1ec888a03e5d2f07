"""The supervisor's recorder, with its real worker, git and nsys."""

import os
import sys
import time
from types import SimpleNamespace

import pytest

from tests.support.cluster import eventually
from tests.support.repository import make_repository
from torchx_prof import Profile
from torchx_prof.agent.versions import versions_of
from torchx_prof.host.children import start_shielded
from torchx_prof.host.clock import SYSTEM_CLOCK
from torchx_prof.node import facts
from torchx_prof.node.task import Task
from torchx_prof.rundir import claim
from torchx_prof.rundir.folder import RunDir
from torchx_prof.rundir.held import HeldAttempt, run_key
from torchx_prof.rundir.manifest import new_manifest


class Children:
    """`ChildProcesses` would make the test's process adopt orphans."""

    def __init__(self):
        self.started = []

    def start(self, command, **options):
        self.started.append(start_shielded(command, **options))
        return self.started[-1]

    def kill_group(self, child):
        facts.ChildProcesses.kill_group(self, child)
        child.wait()


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(facts, "_LAST_WAIT_S", 60)


def recorder_for(nsys="nsys", **fields):
    claim.claim(run := RunDir("run"), new_manifest("id", "name", 1, {}, {}, git={"commit": "at launch"}))
    held, children = HeldAttempt(run.path, run_key(run), 0), Children()
    task = Task("id", held, 0, 1, Profile(), ["train"], {}, None, nsys, {}, False, 0, None, False, **fields)
    return facts.FactsRecorder(task, children, SYSTEM_CLOCK), children.started


def test_one_worker_records_it_all(nsys):
    commit = make_repository()
    recorder, workers = recorder_for(nsys)
    recorder.poll({}, under_nsys=True, due=False)
    assert not workers
    recorder.poll({"torch": "2.6.0"}, under_nsys=True, due=False)
    recorder.close()
    manifest = RunDir("run").manifest
    assert manifest["git"] == {"commit": commit, "dirty": False}
    assert manifest["versions"]["torch"] == "2.6.0" and manifest["versions"]["nsys"].startswith("2026.1")
    assert len(workers) == 1


def test_versions_that_come_late_are_added_and_a_copy_keeps_the_launchs_commit():
    make_repository()
    recorder, _ = recorder_for(runs_copy=True)
    recorder.poll({"torch": "of a helper"}, under_nsys=False, due=False)
    recorder.poll({"torch": "of the trainer"}, under_nsys=False, due=False)
    recorder.close()
    manifest = RunDir("run").manifest
    assert (manifest["versions"], manifest["git"]) == ({"torch": "of the trainer"}, {"commit": "at launch"})


def test_a_git_that_hangs_holds_up_neither_the_versions_nor_the_end(monkeypatch):
    make_repository()
    os.remove(".git/index")
    os.mkfifo(".git/index")
    monkeypatch.setattr(facts, "_LAST_WAIT_S", 0.2)
    recorder, workers = recorder_for("/no/such/nsys")
    recorder.poll({"torch": "2.6.0"}, under_nsys=True, due=False)
    eventually(lambda: RunDir("run").manifest["versions"] == {"torch": "2.6.0"})
    began = time.monotonic()
    recorder.close()
    assert time.monotonic() - began < 5 and workers[0].returncode == -9


def test_another_run_in_the_folders_place_is_left_alone(capfd):
    recorder, _ = recorder_for()
    os.remove("run/run.json")
    claim.claim(RunDir("run"), new_manifest("other", "name", 1, {}, {}))
    recorder.poll({"torch": "2.6.0"}, under_nsys=False, due=False)
    recorder.close()
    assert RunDir("run").manifest["versions"] == {} and capfd.readouterr().err == ""


def test_the_versions_of_a_cuda_build():
    cuda = SimpleNamespace(nccl=SimpleNamespace(version=lambda: (2, 21, 5)))
    torch = SimpleNamespace(__version__="2.6.0+cu124", version=SimpleNamespace(cuda="12.4"), cuda=cuda)
    python = ".".join(map(str, sys.version_info[:3]))
    assert versions_of(torch) == {"python": python, "torch": "2.6.0+cu124", "cuda": "12.4", "nccl": "2.21.5"}
    assert versions_of(object()) == {"python": python}
