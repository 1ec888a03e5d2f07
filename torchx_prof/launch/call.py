"""Runs a callable on every rank through submitit, and brings its results back."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from submitit.core import submission, utils

from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.node.runtime import python_command
from torchx_prof.rundir.atomic import replacing
from torchx_prof.rundir.folder import RunDir

# submitit's own defaults.
_REQUEUES_AFTER_TIMEOUT = 3
CHECKPOINT_SIGNAL = "--signal=USR2@90"


def pack(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> bytes:
    import cloudpickle

    delayed = utils.DelayedSubmission(function, *args, **kwargs)
    delayed.set_timeout(0, _REQUEUES_AFTER_TIMEOUT)
    try:
        return bytes(cloudpickle.dumps(delayed, pickle.HIGHEST_PROTOCOL))
    except Exception as error:
        raise BadInput(
            f"{function!r} or one of its arguments cannot be pickled ({error}). "
            "Open files, locks and connections inside the function."
        ) from None


def command(payload: Path, scheduler: str) -> list[str]:
    # The function may come from a module that only this process's path finds.
    path = [os.path.abspath(entry) for entry in sys.path]
    return python_command("launch.call", str(payload), scheduler, *path)


def main(payload: str, scheduler: str, *path: str) -> int:
    sys.path[:] = dict.fromkeys([*path, *sys.path])
    folder = Path(payload).parent
    os.environ["SUBMITIT_EXECUTOR"] = "slurm" if scheduler == "slurm" else "local"
    job_id = os.environ["TORCHELASTIC_RUN_ID"]
    if scheduler != "slurm":
        same = {"NTASKS": "WORLD_SIZE", "JOB_NUM_NODES": "GROUP_WORLD_SIZE", "NODEID": "GROUP_RANK"}
        same |= {"GLOBALID": "RANK", "LOCALID": "LOCAL_RANK", "JOB_ID": "TORCHELASTIC_RUN_ID"}
        os.environ.update({f"SUBMITIT_LOCAL_{theirs}": os.environ[ours] for theirs, ours in same.items()})
    paths = utils.JobPaths(folder, job_id, int(os.environ["RANK"]))
    # After a requeue, it holds the checkpoint.
    if not paths.submitted_pickle.exists():
        with replacing(paths.submitted_pickle) as draft:
            draft.symlink_to(Path(payload).name)
    paths.result_pickle.unlink(missing_ok=True)
    submission.process_job(folder)
    return 0


def results(run: RunDir, job_id: str, first_to_fail: int, job_status: str) -> list[Any]:
    values = {}
    # The others may have failed only because that one did.
    for rank in dict.fromkeys([first_to_fail, *range(run.manifest["world_size"])]):
        file = utils.JobPaths(run.calls, job_id, rank).result_pickle
        if not file.exists():
            raise RunFailed(f"rank {rank} returned nothing: the job ended as {job_status}. See logs({rank}).")
        outcome, values[rank] = utils.pickle_load(file)
        if outcome == "error":
            raise CallFailed(f"rank {rank} raised an exception:\n{values[rank]}")
    return [values[rank] for rank in sorted(values)]


class CallFailed(RunFailed, utils.FailedJobError):
    """Also submitit's own error, for code that catches that."""
