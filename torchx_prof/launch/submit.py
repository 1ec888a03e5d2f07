"""`submit()`: a command, an AppDef or a callable in, and a running `Job` out."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torchx.runner import Runner, get_runner
from torchx.specs import AppDef, InvalidRunConfigException

from torchx_prof.errors import BadInput
from torchx_prof.launch import compatibility, local
from torchx_prof.launch.hook import profile_app
from torchx_prof.launch.job import Job
from torchx_prof.launch.out_folder import out_path
from torchx_prof.options import values
from torchx_prof.options.profile import Profile, checked_profile
from torchx_prof.plan import commands
from torchx_prof.plan.command_app import command_app, node_resource, whole_number
from torchx_prof.rundir.atomic import replacing
from torchx_prof.rundir.folder import RunDir

_SCHEDULERS = ("slurm", "local_cwd")


def submit(
    target: Sequence[object] | AppDef | Callable[..., object],
    *,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    nodes: int | None = None,
    ranks_per_node: int | None = None,
    gpus_per_node: int | None = None,
    cpus_per_node: int | None = None,
    memory_mb_per_node: int | None = None,
    env: Mapping[str, str] | None = None,
    name: str | None = None,
    max_retries: int | None = None,
    profile: Profile | None = None,
    scheduler: str = "slurm",
    cfg: Mapping[str, Any] | None = None,
    sbatch_args: Sequence[str] | str | None = None,
    srun_args: Sequence[str] | str | None = None,
) -> Job:
    """Start a profiled job, which outlives this process. `cfg` holds torchx's options for the scheduler.

    A command or a callable runs on every rank: on 1 node with 1 rank per GPU, unless the shape is given.
    An AppDef brings its own shape, resources and environment.
    """
    compatibility.require("torchx")
    if scheduler not in _SCHEDULERS:
        raise BadInput(f"scheduler={scheduler!r}: {values.suggestion(str(scheduler), _SCHEDULERS)}")
    profile = checked_profile(profile).replace(sbatch_args=sbatch_args, srun_args=srun_args)
    if (args or kwargs) and not callable(target):
        raise BadInput("args and kwargs are for a callable. Put a command's arguments in its list.")
    if isinstance(target, AppDef):
        shape = {"nodes": nodes, "ranks_per_node": ranks_per_node, "gpus_per_node": gpus_per_node, "env": env}
        shape |= {"cpus_per_node": cpus_per_node, "memory_mb_per_node": memory_mb_per_node}
        for option, value in {**shape, "name": name, "max_retries": max_retries}.items():
            if value is not None:
                raise BadInput(f"{option}={value!r} cannot change an AppDef. Set it in the app's roles.")
        return _launch(profile_app(target, profile), scheduler, cfg)

    files, role = {}, None
    if callable(target):
        # The ranks run this same Python, so this also covers what they alone use.
        compatibility.require("submitit")
        from torchx_prof.launch import call

        role = commands.file_safe(getattr(target, "__name__", type(target).__name__))
        unique = os.urandom(4).hex()
        out = out_path(profile, f"prof-runs/{commands.file_safe(name or role)}-{unique}")
        payload = RunDir(out).calls / f"call-{unique}.pkl"
        files[payload] = call.pack(target, args, kwargs or {})
        checkpoints = [call.CHECKPOINT_SIGNAL] if hasattr(target, "checkpoint") else []
        profile = profile.replace(out=out, sbatch_args=[*checkpoints, *profile.sbatch_args])
        target = call.command(payload, scheduler)
    elif not isinstance(target, list | tuple):
        raise BadInput(
            f"{target!r} cannot be run. Give a list like ['python', 'train.py'], an AppDef or a callable."
        )
    gpus = whole_number("gpus_per_node", gpus_per_node or 0, 0)
    ranks = whole_number("ranks_per_node", max(gpus, 1) if ranks_per_node is None else ranks_per_node, 1)
    app = command_app(
        target,
        nodes=1 if nodes is None else nodes,
        ranks_per_node=ranks,
        resource=node_resource(ranks, cpus_per_node, gpus, memory_mb_per_node),
        env=env or {},
        name=name,
        role=role,
        max_retries=max_retries or 0,
        default_cpus=cpus_per_node is None,
    )
    return _launch(profile_app(app, profile), scheduler, cfg, files)


def _launch(
    app: AppDef, scheduler: str, cfg: Mapping[str, Any] | None, files: Mapping[Any, bytes] = {}
) -> Job:
    if scheduler == "slurm" and not shutil.which("sbatch"):
        raise BadInput(
            "scheduler='slurm' needs sbatch, which is not on PATH. Use a login node, or 'local_cwd'."
        )
    with _runner() as runner:
        info = _dry_run(runner, app, scheduler, dict(cfg or {}))
        for path, content in files.items():
            with replacing(path) as draft:
                draft.write_bytes(content)
        if scheduler == "local_cwd":
            local.start(info.request, info.torchx_prof_plan, keep_log_dir=bool(cfg and cfg.get("log_dir")))
        else:
            try:
                runner.schedule(info)
            except subprocess.CalledProcessError:
                for path in files:
                    path.unlink()
                raise BadInput(
                    "nothing was queued; sbatch's reason is on standard error. Check `cfg`."
                ) from None
    return Job(info.torchx_prof_plan.out)


def _dry_run(runner: Runner, app: AppDef, scheduler: str, cfg: dict[str, Any]) -> Any:
    known = [name for name, _ in runner.scheduler_run_opts(scheduler)]
    for name, value in cfg.items():
        if name.replace("_", "-") not in [each.replace("_", "-") for each in known]:
            raise BadInput(f"cfg has {name!r}, which {scheduler} lacks; {values.suggestion(name, known)}")
        if isinstance(value, os.PathLike) or type(value) is int:
            cfg[name] = str(value)
    # As with `torchx run`, a new job_dir gets a copy of the working directory.
    workspace = os.getcwd() if cfg.get("job_dir") and not os.path.exists(cfg["job_dir"]) else None
    try:
        return runner.dryrun(app, scheduler, cfg=cfg, workspace=workspace)
    except InvalidRunConfigException as error:
        raise BadInput(f"cfg={cfg!r}: {error}") from None


@contextlib.contextmanager
def _runner() -> Iterator[Runner]:
    """torchx's local scheduler sets handlers for TERM and INT. This gives the caller its own back."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT) if on_main_thread}
    try:
        with get_runner() as runner:
            yield runner
    finally:
        for number, handler in handlers.items():
            if handler is not None:
                signal.signal(number, handler)
