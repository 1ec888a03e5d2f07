"""The keeper stands between nsys and the program, and must hide none of nsys's ways in."""

import os
from pathlib import Path

import pytest

from tests.support.runs import LIGHT, exported, run, seen_by, torchx_prof

VERSIONS = pytest.mark.parametrize("version", ["nsys", "old_nsys"])


@VERSIONS
def test_the_program_gets_the_variables_that_a_hand_written_line_gives(version, request, tmp_path):
    """CUDA's driver loads nsys by one of them, which no test here can watch."""
    nsys, env = request.getfixturevalue(version), {**os.environ, "SEEN": str(tmp_path)}
    run(nsys, "profile", "--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", *LIGHT, env=env)
    by_hand = seen_by(tmp_path, 0)["env"]
    torchx_prof("exec", "--nsys", nsys, "--steps=all", "--", *LIGHT, env=env)
    ours = seen_by(tmp_path, 0)["env"]
    assert by_hand.keys() <= ours.keys()
    for name in ("CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH", "LD_PRELOAD", "LD_LIBRARY_PATH"):
        assert ours.get(name) == by_hand.get(name)
    assert Path(ours["CUDA_INJECTION64_PATH"]).is_file()


@VERSIONS
def test_the_preloaded_library_records_the_windows_system_calls(version, request):
    nsys = request.getfixturevalue(version)
    torchx_prof("exec", "--nsys", nsys, "--trace=osrt", "--steps=2:5", "--out=run", "--", *LIGHT)
    (report,) = Path("run").rglob("*.nsys-rep")
    with exported(report) as db:
        # Each step sleeps for 10 ms, and Python's way to sleep depends on its version.
        sleeps = db.execute(
            "SELECT count(*) FROM OSRT_API JOIN StringIds ON id = nameId "
            "WHERE value IN ('clock_nanosleep', 'select') AND \"end\" - start >= 10e6"
        )
        # The raw trace reaches into the steps around the window.
        assert 3 <= sleeps.fetchone()[0] <= 7
