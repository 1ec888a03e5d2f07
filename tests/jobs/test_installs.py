"""The product outside its checkout, and in environments that have nothing of it."""

import html
import importlib.metadata
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.needs import ROOT, unavailable
from tests.support.runs import BIN, TRAIN, captured, on_each, run, succeeded, torchx_prof
from torchx_prof import Profile, submit

NIGHTLY = "torchx-nightly==2026.10.26"
TORCH_NEEDS = (
    "filelock",
    "fsspec",
    "jinja2",
    "markupsafe",
    "mpmath",
    "networkx",
    "sympy",
    "typing_extensions",
)
MAIN_JOB = ["prof.component", "-j", "2x2", "--gpu", "2", "--script", TRAIN, "--steps", "3:6", "--out", "run"]


def venv(folder, borrowed=("torch", "numpy", *TORCH_NEEDS)):
    """A venv with links to this one's copies of some packages, which are too large to install again."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (site,) = folder.glob("lib/python*/site-packages")
    shutil.copy(ROOT / "tests/support/spare_gc.pth", site)
    for name in borrowed:
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    return folder / "bin"


def pip(python, *words):
    if run(sys.executable, "-m", "pip", "--python", python, *words, code=None).returncode:
        unavailable("a package index", f"pip {' '.join(map(str, words))}")


def files_in(folder):
    """The names under a folder or a zip's folder, at any depth, without bytecode."""
    found = set()
    for entry in folder.iterdir():
        if entry.is_dir():
            found |= {f"{entry.name}/{name}" for name in files_in(entry)}
        elif not entry.name.endswith(".pyc"):
            found.add(entry.name)
    return found


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that the build leaves nothing in ours."""
    copy = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "torchx_prof", copy / "torchx_prof", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--message=copy"]):
        run(*git, *words)
    return copy


@pytest.fixture
def without_our_venv(monkeypatch, cluster):
    path = [entry for entry in os.environ["PATH"].split(os.pathsep) if entry != str(BIN)]
    # With no torchrun on PATH, a script runs under the Python that submitted it.
    monkeypatch.setenv(
        "PATH", os.pathsep.join(entry for entry in path if not shutil.which("torchrun", path=entry))
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(repository, without_our_venv, tmp_path, source):
    bin_dir = venv(tmp_path / "venv")
    if source == "wheel":
        pip(bin_dir / "python", "wheel", "--no-deps", "--wheel-dir=wheels", repository)
    target = next(Path("wheels").glob("*.whl")) if source == "wheel" else f"git+file://{repository}"
    pip(bin_dir / "python", "install", target)
    (installed,) = bin_dir.parent.glob("lib/python*/site-packages/torchx_prof")
    assert files_in(installed) == files_in(repository / "torchx_prof")
    run(bin_dir / "torchx", "run", "-s", "slurm", *MAIN_JOB)
    succeeded("run")
    assert captured("run") == on_each(4, [3, 4, 5])
    text = run(bin_dir / "torchx-prof", "report", "run", "--html", "again.html").stdout
    # The page carries the verdict, as far as no markup interrupts it.
    verdict = text.splitlines()[0].partition("`")[0]
    assert verdict in html.unescape(Path("again.html").read_text())
    # The job wrote this one itself, from the copy of the package in its run folder.
    assert verdict in html.unescape(Path("run/report.html").read_text())
    assert files_in(zipfile.Path("run/runtime.zip", "torchx_prof/")) == files_in(installed)


@pytest.mark.longest
def test_torchx_nightly(repository, without_our_venv, tmp_path):
    python = venv(tmp_path / "venv") / "python"
    pip(python, "install", NIGHTLY, "submitit", "nvidia-ml-py", "msgspec", "rich")
    pip(python, "install", "--no-deps", f"git+file://{repository}")
    program = (
        "import sys, torchx_prof as tp; profile = tp.Profile(steps='3:6', out='run');"
        f"job = tp.submit([sys.executable, {TRAIN!r}], nodes=2, gpus_per_node=2, profile=profile,"
        "cfg={'partition': 'gpu', 'time': '30'}); print(job.wait().state)"
    )
    assert run(python, "-c", program).stdout == "SUCCEEDED\n"
    assert captured("run") == on_each(4, [3, 4, 5])
    assert json.loads(Path("run/run.json").read_text())["versions"]["torchx"] != "0.7.0"
    wrap = [
        "prof.wrap",
        "--component=dist.ddp",
        "--steps=3:6",
        "--out=local",
        "--",
        "-j",
        "1x1",
        "--script",
        TRAIN,
    ]
    run(python.with_name("torchx"), "run", "-s", "local_cwd", *wrap)
    assert captured("local") == {0: [3, 4, 5]}
    assert "Traceback" not in run(python.with_name("torchx"), "run", "-s", "slurm", *MAIN_JOB, code=1).stderr


@pytest.mark.parametrize("backend", ["nsys", "torch"])
def test_a_job_whose_nodes_have_only_torch_numpy_and_nvtx(cluster, tmp_path, backend):
    """As in a container: the submitting venv and the checkout are hidden from the tasks."""
    foreign = venv(tmp_path / "venv", ("torch", "numpy", "nvtx", *TORCH_NEEDS))
    shutil.copy(TRAIN, "train.py")
    hide = f"mount -t tmpfs none {BIN} && mount -t tmpfs none {ROOT}/torchx_prof"
    hide += f' && PATH={foreign}:$PATH exec "$@"'
    container = ["unshare", "--map-root-user", "--mount", "sh", "-c", hide, "sh"]
    profile = Profile(steps="3:6", backend=backend, srun_args=container)
    job = submit(["python", "train.py"], nodes=2, gpus_per_node=1, profile=profile)
    status = succeeded(job)
    assert captured(job.run_dir) == on_each(2, [3, 4, 5])
    for rank in status.ranks:
        assert rank.status == "complete"
        assert "nvidia-ml-py is not installed" in rank.metrics_reason
        kinds = [file.kind for file in rank.windows[0].files]
        assert kinds == {"nsys": ["trace", "sqlite"], "torch": ["trace"]}[backend]
    ranks = json.loads(torchx_prof("report", job.run_dir, "--json").stdout)["ranks"]
    assert [[step["step"] for step in rank["steps"]] for rank in ranks] == [[3, 4, 5]] * 2


def test_a_run_folder_reports_on_a_machine_without_nsys(tmp_path):
    job = submit(["python", TRAIN], ranks_per_node=2, profile=Profile(steps="3:6"), scheduler="local_cwd")
    succeeded(job)
    shutil.copytree(job.run_dir, "laptop/run", ignore=shutil.ignore_patterns("*.nsys-rep"))
    env = {"PATH": "/nonexistent", "HOME": str(tmp_path), "TORCHX_PROF_NSYS": "/nonexistent"}
    copied = json.loads(torchx_prof("report", "laptop/run", "--json", env=env).stdout)
    assert copied["ranks"] == job.report().to_json()["ranks"]
    assert "SUCCEEDED" in torchx_prof("status", "laptop/run", env=env).stdout
