"""`run.json`: what was asked for, and the format of the whole folder."""

from __future__ import annotations

import calendar
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torchx_prof.errors import BadInput
from torchx_prof.rundir.atomic import UNREADABLE, create_json, read_small
from torchx_prof.rundir.masking import masked
from torchx_prof.rundir.typed import from_json

FORMAT = 1
MOST_RANKS = 65_536
_CREATED = "%Y-%m-%dT%H:%M:%SZ"
# A site's flags may hold `--export=TOKEN=...`, and say nothing about the profile.
_UNRECORDED = ("sbatch_args", "srun_args")


class _Version(NamedTuple):
    format: int


class _Required(NamedTuple):
    id: str
    world_size: int


def new_manifest(
    run_id: str,
    name: str,
    world_size: int,
    options: Mapping[str, Any],
    versions: Mapping[str, str],
    command: str | None = None,
    git: Mapping[str, object] | None = None,
) -> dict[str, Any]:
    """`command` is masked already."""
    recorded = {key: value for key, value in options.items() if key not in _UNRECORDED}
    if recorded.get("nsys_args"):
        recorded["nsys_args"] = masked(recorded["nsys_args"])
    return {
        "format": FORMAT,
        "id": run_id,
        "name": name,
        "world_size": world_size,
        "command": command,
        "git": git,
        "options": recorded,
        "versions": dict(versions),
    }


def create_manifest(path: Path, manifest: Mapping[str, Any]) -> bool:
    """False where there is one already."""
    return create_json(path, {**manifest, "created": time.strftime(_CREATED, time.gmtime())})


def created_at(manifest: Mapping[str, Any]) -> float | None:
    """In Unix time."""
    try:
        return calendar.timegm(time.strptime(str(manifest.get("created")), _CREATED))
    except ValueError:
        return None


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(read_small(path))
        version = from_json(_Version, manifest).format
        if version <= FORMAT and not 0 < (size := from_json(_Required, manifest).world_size) <= MOST_RANKS:
            raise ValueError(f"`world_size` cannot be {size}")
    except (FileNotFoundError, NotADirectoryError):
        raise BadInput(
            f"{path.parent} is not a run folder: it has no run.json. "
            "Give the folder that was printed when the job was submitted."
        ) from None
    except UNREADABLE as error:
        raise BadInput(
            f"{path} cannot be read ({error}). "
            "Restore it, or give the trace files themselves to `torchx-prof report`."
        ) from None
    if version > FORMAT:
        raise BadInput(f"{path.parent} has format {version}, and this release reads {FORMAT}. Upgrade it.")
    return dict(manifest)
