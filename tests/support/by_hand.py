"""Recordings by nsys alone, with nothing of the product around it."""

import os

from tests.support.runs import run

NSYS_STARTS = 3


def record_by_hand(nsys, folder, *words, **env):
    """With no supervisor, a dead daemon or a failed import costs the recording, so it is redone."""
    report, stream = folder / "out.nsys-rep", folder / "out.qdstrm"
    flags = ["--sample=none", "--cpuctxsw=none", "--output=out", "--force-overwrite=true"]
    # Sessions that share a temporary folder can disturb each other.
    env = {**os.environ, "TMPDIR": str(folder), **env}
    for _ in range(NSYS_STARTS):
        stream.unlink(missing_ok=True)
        done = run(nsys, "profile", *flags, *words, cwd=folder, env=env, code=None)
        if done.returncode == 0 and report.exists() and not stream.exists():
            return report
    raise AssertionError(done.stdout + done.stderr)
