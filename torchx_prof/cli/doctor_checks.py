"""What works on this machine, found out by trying it."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from torchx_prof import slurm
from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.host import scratch
from torchx_prof.host.children import ChildProcesses
from torchx_prof.host.runtime import python_command
from torchx_prof.launch import compatibility
from torchx_prof.launch.out_folder import check_out, out_path
from torchx_prof.node.metrics.nvml import Nvml
from torchx_prof.nsys import fit as nsys_fit
from torchx_prof.nsys.program import ask, find_nsys
from torchx_prof.options.profile import Profile
from torchx_prof.plan.nsys_flags import nsys_flags, traces_cuda
from torchx_prof.rundir.folder import RunDir
from torchx_prof.rundir.status import RankStatus

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SUBMITIT_EXECUTOR")
_TRIAL_TIMEOUT_S = 300


class Check(NamedTuple):
    name: str
    result: Literal["ok", "warning", "failed"]
    text: str
    fix: str | None = None


def run_checks(profile: Profile) -> Iterator[Check]:
    yield _package("torchx")
    yield _package("submitit")
    yield _slurm()
    yield _output(profile)
    yield _scratch(profile)
    nvml = Nvml(ChildProcesses(), 0, os.environ.get("CUDA_VISIBLE_DEVICES"))
    nvml.close()
    yield _nvml(nvml)
    if profile.backend == "nsys":
        yield (program := _nsys(profile))
        if program.result == "failed":
            return
    try:
        status, kernels = _trial(profile, on_gpu=bool(nvml.addresses))
    except RunFailed as error:
        yield Check("window", "failed", str(error), "run the same command again to see whether it lasts")
        return
    yield _window(status)
    if kernels is not None:
        yield kernels
    if profile.backend == "nsys" and profile.gpu_metrics != "off":
        yield _counters(status, required=profile.gpu_metrics == "on")


def _package(name: str) -> Check:
    if problem := compatibility.problem(name):
        # Only launching needs it, so a node's container may well go without.
        return Check(name, "failed" if compatibility.is_installed(name) else "warning", *problem)
    if name == "torchx" and (problem := compatibility.command_line_problem()):
        return Check(name, "warning", *problem)
    return Check(name, "ok", compatibility.installed(name))


def _slurm() -> Check:
    if not shutil.which("sbatch"):
        return Check("slurm", "warning", "sbatch is not on PATH", "use a login node, or -s local_cwd")
    version, partitions = slurm.run("sbatch", "--version"), slurm.run("sinfo", "--noheader", "--format=%R")
    if partitions.returncode:
        said = " ".join(partitions.stderr.split())[:300]
        return Check("slurm", "failed", f"Slurm does not answer: {said}", "ask its administrator")
    text = f"{version.stdout.strip()}, partitions {', '.join(partitions.stdout.split())}"
    if slurm.run("sacct", "--noheader", "--jobs=1").returncode:
        fix = "`torchx run` queues the job but exits with 1; follow it with `torchx-prof status`"
        return Check("slurm", "warning", f"{text}, no accounting", fix)
    return Check("slurm", "ok", text)


def _output(profile: Profile) -> Check:
    out = out_path(profile, "prof-runs")
    try:
        nearest = check_out(out)
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(bytes(4096))
    except (BadInput, OSError) as error:
        return Check(
            "output", "failed", str(error), "give `out` a new folder on a file system all nodes share"
        )
    return _space("output", nearest, "give `out` a folder with more room")


def _scratch(profile: Profile) -> Check:
    try:
        folder = scratch.Scratch(scratch.candidates(profile.scratch, os.environ), f"doctor{os.getpid()}", 0)
    except RunFailed as error:
        return Check("scratch", "failed", str(error), "set `scratch` or TMPDIR")
    folder.remove()
    root, fix = folder.shared.parent, "point `scratch` at a roomy disk of the node's own"
    if (kind := scratch.file_system(root)).startswith(scratch.NETWORKED):
        return Check("scratch", "warning", f"{root} is on {kind}, where SQLite may lack locks", fix)
    if kind.startswith(scratch.IN_MEMORY):
        return Check("scratch", "warning", f"{root} is on {kind}, where traces take the job's memory", fix)
    return _space("scratch", root, fix)


def _space(name: str, folder: Path, fix: str) -> Check:
    free = scratch.free_mb(folder)
    text = f"{folder} has {free / 1024:.1f} GB free"
    return Check(name, "ok", text) if free >= scratch.ROOMY_MB else Check(name, "warning", text, fix)


def _nvml(nvml: Nvml) -> Check:
    if nvml.problem:
        fix = "check a compute node: srun --gpus=1 torchx-prof doctor"
        return Check("nvml", "warning", nvml.problem, fix)
    if nvml.sick:
        return Check("nvml", "warning", f"GPU {nvml.sick[0]} does not answer NVML", "ask an administrator")
    kind = "SM, tensor and DRAM utilisation (GPM)" if nvml.has_gpm else "plain utilisation"
    return Check("nvml", "ok", f"GPUs at {', '.join(nvml.addresses or ())}, with {kind}")


def _nsys(profile: Profile) -> Check:
    fix = "load Nsight Systems' module, give its path as `nsys`, or use backend=torch"
    nsys = find_nsys(profile.nsys or "nsys")
    if nsys is None:
        return Check("nsys", "failed", f"{profile.nsys or 'nsys'} was not found", fix)
    try:
        version = ask(nsys, "--version", timeout=nsys_fit.PROBE_TIMEOUT_S).strip()
    except RunFailed as error:
        return Check("nsys", "failed", str(error), fix)
    return Check("nsys", "ok", f"{version}, at {nsys}")


def _trial(profile: Profile, on_gpu: bool) -> tuple[RankStatus, Check | None]:
    """Profile a few steps of a tiny program, just as a job would be."""
    with tempfile.TemporaryDirectory() as folder:
        trial = profile.replace(steps="1:4", ranks="all", metrics_nodes="all", out=folder, strict=False)
        trial = trial.replace(after="continue", gpu_metrics="off" if profile.gpu_metrics == "off" else "auto")
        program = python_command("cli.doctor_trial", profile.backend, "gpu" if on_gpu else "cpu")
        command = python_command("node.handwritten", json.dumps(trial.to_json()), *program)
        env = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
        try:
            done = subprocess.run(
                command, env=env, capture_output=True, errors="replace", timeout=_TRIAL_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            raise RunFailed(f"a trial of three steps did not end within {_TRIAL_TIMEOUT_S} s") from None
        kernels = _kernels(folder, trial, done.stdout.strip()) if on_gpu else None
        return RunDir(folder).attempt(0).status(0), kernels


def _kernels(folder: str, trial: Profile, why_not_launched: str) -> Check:
    if why_not_launched:
        fix = "run this where the job runs, with its GPUs and its container"
        return Check("kernels", "warning", f"the trial could not launch a kernel: {why_not_launched}", fix)
    if not traces_cuda(nsys_flags(trial, metrics=False)) and trial.backend == "nsys":
        return Check("kernels", "warning", "`trace` leaves CUDA out", "add cuda to `trace`")
    try:
        from torchx_prof.report.api import load_report
    except ImportError as error:
        return Check("kernels", "warning", f"counting them needs {error.name}", f"install {error.name} here")
    ranks = load_report(folder).job.ranks if RunDir(folder).holds_run() else []
    count = sum(d.totals.kernel_count for rank in ranks for window in rank.windows for d in window.devices)
    text = f"a trial profile holds {count} of 3 kernels"
    if count == 3:
        return Check("kernels", "ok", text)
    return Check(
        "kernels", "failed", text, "use a profiler at least as new as the driver, and detach any other"
    )


def _window(status: RankStatus) -> Check:
    if status.status != "complete":
        fix = "fix what the reason names; docs/troubleshooting.md has more"
        return Check("window", "failed", f"a trial profile is {status.status}: {status.reason}", fix)
    window = status.windows[0]
    text = f"a trial profile holds {len(window.steps)} of 3 steps, in {window.events} events"
    return (
        Check("window", "warning", text, "; ".join(status.notes))
        if status.notes
        else Check("window", "ok", text)
    )


def _counters(status: RankStatus, required: bool) -> Check:
    if status.metrics_source == "nsys":
        return Check("counters", "ok", "nsys may read the GPUs' counters")
    fix = "until that is fixed, jobs sample NVML" if status.metrics_source else "run this on a node with GPUs"
    return Check(
        "counters", "failed" if required else "warning", status.metrics_reason or "there is no GPU", fix
    )
