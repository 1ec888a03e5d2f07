"""Things that the tests need from the machine."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TOOLS = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "torchx-prof"


def unavailable(what, command):
    """Skip, with the command that would get `what`. CI must have everything, so there it is a failure."""
    message = f"{what} is missing; get it with: {command}"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def need_nsys(version):
    for path in (TOOLS / f"nsys-{version}").glob("nsight-compute*/**/host/target-linux-*/nsys"):
        return str(path)
    return unavailable(f"nsys {version}", f"scripts/get-nsys.sh {version}")
