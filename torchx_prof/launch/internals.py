"""What we use of torchx and submitit, and how to find out whether the installed release has it.

Nothing of theirs is imported at the top, since some releases cannot be imported at all.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Internals(NamedTuple):
    # The release that a refusal recommends.
    tested: str
    # The names under which pip may have installed the package.
    distributions: tuple[str, ...]
    # By module: `name`, `Class.member`, or either with `(argument, ...)`.
    names: Mapping[str, list[str]]
    # What no name proves, such as that an override of ours is called. Each key says what would be lacking.
    behaviours: Mapping[str, Callable[[], bool]]


def _pre_proc_replaces_the_request() -> bool:
    from torchx.schedulers.slurm_scheduler import SlurmScheduler
    from torchx.specs import AppDef, AppDryRunInfo, Role

    class Offline(SlurmScheduler):
        """The real one asks Slurm about its partitions."""

        def _submit_dryrun(self, app: Any, cfg: Any) -> Any:
            return AppDryRunInfo("stock", repr)

    class Replacing(Role):
        def pre_proc(self, scheduler: str, dryrun_info: Any) -> Any:
            dryrun_info.request = f"ours, for {scheduler}"
            return dryrun_info

    app = AppDef("probe", [Replacing("probe", "", entrypoint="true")])
    return bool(Offline("probe").submit_dryrun(app, {}).request == "ours, for slurm")


def _submissions_pass_the_override() -> bool:
    import submitit

    seen = []

    class Noting(submitit.AutoExecutor):
        def _internal_process_submissions(self, delayed_submissions: list[Any]) -> list[Any]:
            seen.append(self._executor.parameters)
            return super()._internal_process_submissions(delayed_submissions)

    # The debug executor starts no process, and calls the function only when asked for its result.
    with tempfile.TemporaryDirectory() as folder:
        executor = Noting(folder, "debug")
        executor.submit(int)
        executor.map_array(int, ["0"])
    return len(seen) == 2


def _finds_its_executors() -> bool:
    """Before 1.5.4 this takes `pkg_resources`, which setuptools has dropped. A callable's ranks do it too."""
    from submitit.core import plugins

    return {"slurm", "local", "debug"} <= plugins.get_executors().keys()


def _saves_through_utils() -> bool:
    from submitit.core import submission

    return {"utils", "temporary_save_path"} <= set(submission.process_job.__code__.co_names)


def _reads_the_local_variables() -> bool:
    from submitit.local.local import LocalJobEnvironment

    ours = ("JOB_ID", "NTASKS", "JOB_NUM_NODES", "NODEID", "GLOBALID", "LOCALID")
    return {f"SUBMITIT_LOCAL_{name}" for name in ours} <= set(LocalJobEnvironment._env.values())


TORCHX = Internals(
    tested="0.7.0",
    distributions=("torchx", "torchx-nightly"),
    names={
        "torchx": ["IMAGE", "__version__"],
        "torchx.specs": [
            "AppDef(name, roles, metadata)",
            "InvalidRunConfigException",
            "Resource(cpu, gpu, memMB)",
            "Role(name, image, entrypoint, args, env, resource, metadata)",
            "Role(num_replicas, min_replicas, max_retries)",
            "Role.pre_proc",
            "named_resources",
        ],
        "torchx.specs.builders": ["materialize_appdef"],
        "torchx.specs.finder": [
            "ComponentNotFoundException",
            "ComponentValidationException",
            "get_component",
        ],
        "torchx.runner": [
            "Runner.dryrun(cfg, workspace)",
            "Runner.schedule",
            "Runner.scheduler_run_opts",
            "get_runner",
        ],
        "torchx.runner.config": ["load_sections(prefix)"],
        "torchx.schedulers.local_scheduler": [
            "PopenRequest(app_id, log_dir, role_params)",
            "ReplicaParam(args, env, cwd)",
        ],
        "torchx.schedulers.slurm_scheduler": [
            "SlurmBatchRequest(cmd, replicas, job_dir, max_retries)",
            "SlurmBatchRequest.materialize",
            "SlurmReplicaRequest(sbatch_opts, srun_opts)",
        ],
    },
    behaviours={"a scheduler that lets Role.pre_proc replace its request": _pre_proc_replaces_the_request},
)

SUBMITIT = Internals(
    tested="1.5.4",
    distributions=("submitit",),
    names={
        "submitit": [
            "AutoExecutor._internal_process_submissions",
            "AutoExecutor.which",
            # It came with the move of the checkpoint signal from USR1 to USR2, the one that we ask Slurm for.
            "JobEnvironment.USR_SIG",
            "LocalExecutor(python)",
            "SlurmExecutor(python)",
        ],
        "submitit.core.submission": ["process_job"],
        "submitit.core.utils": [
            "DelayedSubmission.set_timeout",
            "FailedJobError",
            "JobPaths.result_pickle",
            "JobPaths.submitted_pickle",
            "pickle_load",
            "temporary_save_path",
        ],
        "submitit.helpers": ["TorchDistributedEnvironment.export(set_cuda_visible_devices, overwrite)"],
    },
    behaviours={
        "a way to find its executors": _finds_its_executors,
        "an AutoExecutor that calls _internal_process_submissions": _submissions_pass_the_override,
        "a process_job that calls utils.temporary_save_path": _saves_through_utils,
        "the SUBMITIT_LOCAL variables": _reads_the_local_variables,
    },
)

PACKAGES = {"torchx": TORCHX, "submitit": SUBMITIT}
