"""Finding the nsys program, and asking it things."""

from __future__ import annotations

import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from torchx_prof.errors import RunFailed

_INCLUDE_JSON = "--include-json=true"


def _install_patterns() -> Iterator[str]:
    for name in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(name):
            yield f"{glob.escape(os.environ[name])}/bin/nsys"
    yield "/usr/local/cuda*/bin/nsys"
    yield "/opt/nvidia/nsight-systems*/*/bin/nsys"
    inside_nsight_compute = "host/target-linux-*/nsys"
    yield f"/opt/nvidia/nsight-compute/*/{inside_nsight_compute}"
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    prefixes = [glob.escape(os.environ[name]) for name in ("CUDA_HOME", "CONDA_PREFIX") if name in os.environ]
    for prefix in (*prefixes, "/usr/local/cuda*", f"{glob.escape(cache)}/torchx-prof/nsys-*"):
        yield f"{prefix}/nsight-compute*/{inside_nsight_compute}"


def find_nsys(given: str | None = None) -> str | None:
    """The given program, else PATH's, else the newest in the usual places of CUDA and Nsight."""
    given = given or os.environ.get("TORCHX_PROF_NSYS") or "nsys"
    found = shutil.which(os.path.expanduser(given))
    if found or given != "nsys":
        return found and os.path.abspath(found)
    for pattern in _install_patterns():
        programs = [path for path in glob.glob(pattern) if os.access(path, os.X_OK)]
        if programs:
            return max(programs, key=lambda path: [int(number) for number in re.findall(r"\d+", path)])
    return None


def gist(output: str) -> str:
    """What nsys said, on one line, without its progress bars and usage text."""
    noise = (
        r"\[[\d/]+\]|Processing|Generat|Collecting|Capture range|usage:|Try 'nsys|Use the '|/.*\.nsys-rep$"
    )
    lines = (line.strip() for line in output.replace("\r", "\n").splitlines())
    return " ".join(line for line in lines if line and not re.match(noise, line))[:500]


def ask(nsys: str, *args: str, timeout: float | None, tmpdir: Path | None = None) -> str:
    """Run an nsys command to its end, and return all that it printed."""
    try:
        done = subprocess.run(
            [nsys, *args],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=timeout,
            env={**os.environ, "TMPDIR": str(tmpdir)} if tmpdir else None,
        )
    except subprocess.TimeoutExpired:
        raise RunFailed(f"`nsys {args[0]}` did not end within {timeout:g} s") from None
    except OSError as error:
        raise RunFailed(f"{nsys} cannot start: {error.strerror}") from None
    if done.returncode:
        raise RunFailed(f"`nsys {args[0]}` exited with {done.returncode}: {gist(done.stdout)}")
    return done.stdout


def export_sqlite(
    nsys: str, report: Path, database: Path, timeout: float | None = None, tmpdir: Path | None = None
) -> None:
    """`database` must be on a local disk: SQLite needs locks."""
    args = ["--type=sqlite", "--force-overwrite=true", f"--output={database.absolute()}"]
    args.append(str(report.absolute()))
    try:
        # NCCL's groups and sizes are exported only with this flag.
        output = ask(nsys, "export", _INCLUDE_JSON, *args, timeout=timeout, tmpdir=tmpdir)
    except RunFailed as error:
        if _INCLUDE_JSON not in str(error):
            raise
        output = ask(nsys, "export", *args, timeout=timeout, tmpdir=tmpdir)  # an older nsys, which lacks it
    if not database.exists():
        raise RunFailed(f"`nsys export` wrote nothing: {gist(output)}")
