"""Where a job's run folder goes, and whether it could be made there. Nothing is written."""

from __future__ import annotations

import os
from pathlib import Path

from torchx_prof.errors import BadInput
from torchx_prof.options.profile import Profile
from torchx_prof.rundir import claim
from torchx_prof.rundir.folder import RunDir


def out_path(profile: Profile, default: str) -> str:
    return os.path.abspath(os.path.expanduser(profile.out or default))


def check_out(out: str) -> Path:
    """Returns the nearest folder that exists."""
    if RunDir(out).holds_run() or RunDir(out).holds_remains():
        raise claim.taken(RunDir(out))
    if not out.isprintable() or os.pathsep in out or max(len(os.fsencode(p)) for p in Path(out).parts) > 240:
        raise BadInput(
            f"out={out!r} cannot go on PYTHONPATH. "
            "Give a path without ':', control characters or very long names."
        )
    nearest = next(folder for folder in (Path(out), *Path(out).parents) if os.path.lexists(folder))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        raise BadInput(f"out={out!r} cannot be written: {nearest} is no folder of yours. Give another.")
    return nearest
