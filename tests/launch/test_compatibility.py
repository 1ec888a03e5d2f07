"""A torchx or a submitit that lacks something we use is refused, before anything is queued."""

import ast
import dataclasses
import importlib
import importlib.metadata
import os
import re
import sys
from pathlib import Path

import pytest
import submitit
from packaging.requirements import Requirement
from submitit.core import submission
from submitit.local.local import LocalJobEnvironment
from torchx.runner import get_runner
from torchx.schedulers import slurm_scheduler
from torchx.specs import AppDef, Role, finder
from torchx.specs.finder import ComponentValidationException

from tests.needs import ROOT, unavailable
from tests.support.runs import run, torchx
from torchx_prof import AutoExecutor, BadInput, components, profile_app, submit
from torchx_prof.cli import doctor_checks
from torchx_prof.launch import compatibility
from torchx_prof.launch.internals import PACKAGES

APP = AppDef("app", [Role("worker", "", entrypoint="python")])
VERSIONS = {name: importlib.metadata.version(name) for name in PACKAGES}


@pytest.fixture(autouse=True)
def judged_anew(tmp_path, monkeypatch):
    """In an empty folder, which must stay so, and with no Slurm within reach."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    compatibility.problem.cache_clear()
    yield
    compatibility.problem.cache_clear()
    assert list(tmp_path.iterdir()) == []


def ignore_pre_proc(monkeypatch):
    def submit_dryrun(self, app, cfg):
        return self._submit_dryrun(app, cfg)

    monkeypatch.setattr(slurm_scheduler.SlurmScheduler, "submit_dryrun", submit_dryrun)


def bypass_the_override(monkeypatch):
    monkeypatch.setattr(submitit.AutoExecutor, "submit", lambda self, *call: self._executor.submit(*call))


def drop_job_dir(monkeypatch):
    request = dataclasses.make_dataclass(
        "Request", ["cmd", "replicas", "max_retries"], namespace={"materialize": str}
    )
    monkeypatch.setattr(slurm_scheduler, "SlurmBatchRequest", request)


@pytest.mark.parametrize("package", PACKAGES)
def test_the_installed_release_is_accepted(package):
    assert doctor_checks._package(package) == (package, "ok", f"{package} {VERSIONS[package]}", None)


@pytest.mark.parametrize(
    ("package", "damage", "named"),
    [
        ("torchx", ignore_pre_proc, "lets Role.pre_proc replace its request"),
        ("torchx", drop_job_dir, "`job_dir` of torchx.schedulers.slurm_scheduler.SlurmBatchRequest"),
        ("torchx", lambda m: m.delattr(Role, "pre_proc"), ": torchx.specs.Role.pre_proc"),
        (
            "torchx",
            lambda m: m.setitem(sys.modules, "torchx.specs.builders", None),
            "the module torchx.specs.b",
        ),
        ("submitit", bypass_the_override, "calls _internal_process_submissions"),
        ("submitit", lambda m: m.delattr(submission, "process_job"), "submission.process_job"),
        ("submitit", lambda m: m.setattr(submission, "process_job", lambda folder: 0), "temporary_save_path"),
        ("submitit", lambda m: m.setattr(LocalJobEnvironment, "_env", {}), "the SUBMITIT_LOCAL variables"),
    ],
)
def test_what_is_lacking_is_named_whatever_the_number(monkeypatch, package, damage, named):
    damage(monkeypatch)
    _, result, text, fix = doctor_checks._package(package)
    assert result == "failed"
    assert text.startswith(f"{package} {VERSIONS[package]} lacks") and named in text
    # A plain install would find the requirement satisfied.
    assert f"pip uninstall --yes {package} && " in fix
    assert fix.endswith(f"pip install {package}=={PACKAGES[package].tested}")


@pytest.mark.parametrize(
    ("damage", "way_in", "error"),
    [
        (ignore_pre_proc, lambda: components.component(script="train.py"), ComponentValidationException),
        (ignore_pre_proc, lambda: components.wrap(component="utils.echo"), ComponentValidationException),
        (ignore_pre_proc, lambda: profile_app(APP), BadInput),
        (ignore_pre_proc, lambda: submit(APP, scheduler="local_cwd"), BadInput),
        (ignore_pre_proc, lambda: submit(["true"], scheduler="local_cwd"), BadInput),
        (bypass_the_override, lambda: submit(int, scheduler="local_cwd"), BadInput),
        (bypass_the_override, lambda: AutoExecutor("logs", "local"), BadInput),
    ],
)
def test_every_way_in_refuses(monkeypatch, damage, way_in, error):
    damage(monkeypatch)
    with pytest.raises(error, match=r"lacks what torchx_prof needs: .*\. Nothing was queued\. Run: .* pip "):
        way_in()


def test_a_command_needs_no_submitit(monkeypatch):
    bypass_the_override(monkeypatch)
    with pytest.raises(BadInput, match="needs sbatch"):
        submit(["true"])


def test_a_node_without_the_package_only_gets_a_warning(monkeypatch):
    monkeypatch.delitem(sys.modules, "submitit")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if "site-packages" not in entry])
    fix = f"{sys.executable} -m pip install submitit=={PACKAGES['submitit'].tested}"
    assert doctor_checks._package("submitit") == ("submitit", "warning", "submitit is not installed", fix)


def test_doctor_says_when_only_torchx_run_is_broken(monkeypatch):
    """As under torchx 0.4.0, which takes an entry point's loader for its module."""
    monkeypatch.setattr(finder, "_components", None)
    monkeypatch.setattr(finder, "_load_components", lambda: run.__file__)
    _, result, text, fix = doctor_checks._package("torchx")
    assert result == "warning" and "`torchx run` cannot load prof.component (AttributeError: " in text
    assert "submit()" in fix


def test_a_field_that_a_newer_torchx_adds_to_its_request_is_kept(monkeypatch):
    stock = slurm_scheduler.SlurmScheduler._submit_dryrun

    def with_a_new_field(self, app, cfg):
        info = stock(self, app, cfg)
        info.request.images_to_push = ["image"]
        return info

    monkeypatch.setattr(slurm_scheduler.SlurmScheduler, "_submit_dryrun", with_a_new_field)
    with get_runner() as runner:
        request = runner.dryrun(profile_app(APP), "slurm").request
    assert request.images_to_push == ["image"] and not hasattr(request, "replicas")


def names_in_use(file):
    """The dotted names in torchx and submitit that a file imports, or reads from an imported module."""
    nodes, modules = list(ast.walk(ast.parse(file.read_text()))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            modules |= {alias.name: alias.name for alias in node.names if alias.name in PACKAGES}
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in PACKAGES:
            for alias in node.names:
                try:
                    modules[alias.name] = importlib.import_module(f"{node.module}.{alias.name}").__name__
                except ModuleNotFoundError:
                    yield f"{node.module}.{alias.name}"
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in modules:
            yield f"{modules[node.value.id]}.{node.attr}"


def test_all_that_the_source_uses_is_checked():
    checked = {
        f"{module}.{name.partition('(')[0].partition('.')[0]}"
        for internals in PACKAGES.values()
        for module, names in internals.names.items()
        for name in names
    }
    files = [file for file in (ROOT / "torchx_prof").rglob("*.py") if file.name != "internals.py"]
    mentioning = [file for file in files if re.search(r"(from|import) (torchx|submitit)\b", file.read_text())]
    used = {name for file in mentioning for name in names_in_use(file)}
    assert "submitit.core.submission.process_job" in used
    # Without these, a misspelt resource only gets no suggestion.
    optional = {f"torchx.specs.named_resources_{kind}.NAMED_RESOURCES" for kind in ("aws", "generic")}
    assert used - checked == optional


@pytest.mark.parametrize("package", PACKAGES)
def test_the_manual_and_pip_agree_on_the_versions(package):
    lines = (ROOT / "setup.cfg").read_text().split()
    (bound,) = [Requirement(line).specifier for line in lines if line.startswith(f"{package}>=")]
    assert PACKAGES[package].tested in bound
    oldest = str(bound).removeprefix(">=")
    assert f"| {package} | {oldest} or later" in (ROOT / "docs/install.md").read_text()


@pytest.fixture(scope="module")
def old_releases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    words = ["install", "--no-deps", "--no-compile", f"--target={folder}", "torchx==0.1.2", "submitit==1.4.5"]
    if run(sys.executable, "-m", "pip", *words, code=None).returncode:
        unavailable("a package index", f"pip {' '.join(words)}")
    return {**os.environ, "PYTHONPATH": str(folder)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "refusal"),
    [
        ("from torchx_prof import submit; submit(['true'], scheduler='local_cwd')", "torchx 0.1.2 "),
        ("import torchx_prof; torchx_prof.AutoExecutor('logs', 'local')", "submitit 1.4.5 lacks"),
    ],
)
def test_a_real_old_release_is_refused_by_one_error(old_releases, statement, refusal):
    error = run(sys.executable, "-c", statement, env=old_releases, code=1).stderr
    assert error.count("Traceback") == 1 and old_releases["PYTHONPATH"] not in error
    package = refusal.split()[0]
    assert f"UnsupportedVersion: {refusal}" in error.splitlines()[-1]
    assert error.endswith(f"Run: {sys.executable} -m pip install {package}=={PACKAGES[package].tested}\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "lost", ["specs.Role.pre_proc", "IMAGE", "specs.finder.ComponentValidationException"]
)
def test_torchx_run_refuses_with_no_traceback(tmp_path_factory, lost):
    site = tmp_path_factory.mktemp("site")
    # After torchx's own modules have taken their copies, as if the name had moved.
    Path(site, "sitecustomize.py").write_text(
        "import torchx.cli.main\n"
        "torchx.specs.finder.ModuleComponentsFinder('torchx.components', '').find()\n"
        f"del torchx.{lost}"
    )
    env = {**os.environ, "PYTHONPATH": str(site)}
    error = torchx("run", "-s", "local_cwd", "prof.component", "--", "true", env=env, code=1).stderr
    assert f"lacks what torchx_prof needs: torchx.{lost}. Nothing was queued." in error
    assert "Traceback" not in error
