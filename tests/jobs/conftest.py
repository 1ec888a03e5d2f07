"""Whole jobs, on real Slurm and under real nsys."""

import os
import shutil
import sys

import pytest

from tests.needs import ROOT, unavailable
from tests.support.cluster import running_cluster
from tests.support.runs import BIN, run
from torchx_prof.host.runtime import python_command
from torchx_prof.launch import requests


@pytest.fixture(autouse=True)
def as_a_user(tmp_path, monkeypatch, nsys):
    """In a folder of their own, with the venv active and nsys on PATH."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([str(BIN), os.environ["PATH"], os.path.dirname(nsys)]))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    (tmp_path / "tmp").mkdir()


@pytest.fixture(scope="session")
def cluster_with_accounting():
    with running_cluster(accounting=True) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def cluster_without_accounting():
    with running_cluster(accounting=False) as cluster:
        yield cluster


def _using(cluster, monkeypatch):
    monkeypatch.setenv("PATH", cluster.bin, prepend=os.pathsep)
    yield cluster
    cluster.clear()


@pytest.fixture
def cluster(cluster_with_accounting, monkeypatch, as_a_user):
    yield from _using(cluster_with_accounting, monkeypatch)


@pytest.fixture
def bare_cluster(cluster_without_accounting, monkeypatch, as_a_user):
    yield from _using(cluster_without_accounting, monkeypatch)


@pytest.fixture
def shorten(monkeypatch):
    """Sets a timer in the batch script's processes and the supervisors of the Slurm jobs that follow."""

    def set_timer(module, name, value):
        *python, boot, home = python_command()
        setting = f"import sys; sys.path.insert(0, sys.argv[1]); import torchx_prof.{module} as m; "
        setting += f"assert m.{name} > {value}; m.{name} = {value}; "
        patched = [*python, setting + boot, home]
        monkeypatch.setattr(
            requests, "python_command", lambda *words: python_command(*words) if words else patched
        )

    return set_timer


@pytest.fixture(params=["slurm", "local_cwd"])
def scheduler(request):
    if request.param == "slurm":
        request.getfixturevalue("cluster")
    return request.param


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    if not shutil.which("gcc"):
        unavailable("gcc", "sudo apt-get install gcc")
    run("gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", ROOT / "tests/support/nvml.c")
    (folder / "nsys").write_text(
        f"#!{sys.executable}\n{(ROOT / 'tests/support/counters_nsys.py').read_text()}"
    )
    (folder / "nsys").chmod(0o755)
    return folder


@pytest.fixture
def gpus(stand_ins, tmp_path, monkeypatch, nsys, as_a_user):
    """Four stand-in GPUs on every host. Returns the folder that notes who took their counters."""
    counters = tmp_path / "counters"
    counters.mkdir()
    monkeypatch.setenv("PATH", str(stand_ins), prepend=os.pathsep)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_ins))
    monkeypatch.setenv("COUNTERS", str(counters))
    monkeypatch.setenv("REAL_NSYS", nsys)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return counters
