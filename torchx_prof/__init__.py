"""Profile distributed PyTorch training on Slurm, with no change to its code."""

from __future__ import annotations

import importlib

__version__ = "0.1.0"

# Every rank imports this package at start-up, so each name is loaded on first use.
_HOMES = {
    "AutoExecutor": "launch.executor",
    "BadInput": "errors",
    "Job": "launch.job",
    "Profile": "options.profile",
    "RunFailed": "errors",
    "diff": "report.diff",
    "load_report": "report.api",
    "profile_app": "launch.hook",
    "range": "agent.api",
    "step": "agent.api",
    "submit": "launch.submit",
}
# `range` stays out, so that a star import does not hide the built-in.
__all__ = ["AutoExecutor", "BadInput", "Job", "Profile", "RunFailed", "load_report", "profile_app", "submit"]
__all__ += ["diff", "step"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchx_prof.agent.api import range as range
    from torchx_prof.agent.api import step
    from torchx_prof.errors import BadInput, RunFailed
    from torchx_prof.launch.executor import AutoExecutor
    from torchx_prof.launch.hook import profile_app
    from torchx_prof.launch.job import Job
    from torchx_prof.launch.submit import submit
    from torchx_prof.options.profile import Profile
    from torchx_prof.report.api import load_report
    from torchx_prof.report.diff import diff


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    except Exception:
        importlib.import_module(f"{__name__}.launch.compatibility").explain_failed_import(name)
        raise
    value = globals()[name] = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
