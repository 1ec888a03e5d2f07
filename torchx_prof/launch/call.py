"""Runs a callable on every rank through submitit, and brings its results back."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from submitit import helpers
from submitit.core import submission, utils

from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.host.runtime import python_command
from torchx_prof.rundir.atomic import replacing
from torchx_prof.rundir.folder import RunDir
from torchx_prof.rundir.held import HeldAttempt, run_key
from torchx_prof.terminal import say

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
    # After a requeue this file holds the callable's checkpoint, and must stay.
    if not paths.submitted_pickle.exists():
        with replacing(paths.submitted_pickle) as draft:
            draft.symlink_to(Path(payload).name)
    paths.result_pickle.unlink(missing_ok=True)
    _let_export_overwrite()
    _save_into_held_folder(RunDir(folder.parent))
    submission.process_job(folder)
    return 0


def _let_export_overwrite() -> None:
    """A rank has torchrun's variables, and submitit's helper refuses to set them a second time."""
    export = helpers.TorchDistributedEnvironment.export

    @functools.wraps(export)
    def overwriting(self: Any, set_cuda_visible_devices: bool = True, overwrite: bool = False) -> Any:
        return export(self, set_cuda_visible_devices, overwrite=True)

    helpers.TorchDistributedEnvironment.export = overwriting  # type: ignore[method-assign]


def _save_into_held_folder(run: RunDir) -> None:
    """submitit fails a call whose result it cannot save, but the run folder must not decide the exit code."""
    held, save_path = HeldAttempt(run.path, run_key(run), 0), utils.temporary_save_path

    @contextlib.contextmanager
    def following(path: Path) -> Iterator[Path]:
        with contextlib.ExitStack() as stack:
            try:
                draft = stack.enter_context(replacing(held.find().run.calls / path.name))
                draft.touch()
            except OSError as error:
                say(f"{path} is not saved: {error.strerror}")
                stack.pop_all()
                draft = Path(os.devnull)
            yield draft

    utils.temporary_save_path = lambda path: (  # type: ignore[assignment]
        following(Path(path)) if Path(path).parent == run.calls and held.key else save_path(path)
    )


def results(run: RunDir, job_id: str, first_to_fail: int, job_status: str) -> list[Any]:
    values = {}
    # The first rank to fail comes first, since the others' errors may only follow from its own.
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
