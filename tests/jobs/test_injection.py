"""The keeper stands between nsys and the program, and must hide none of nsys's ways in."""

import os
from pathlib import Path

import pytest

from tests.support.by_hand import record_by_hand
from tests.support.runs import LIGHT, exported, seen_by, torchx_prof

VERSIONS = pytest.mark.parametrize("version", ["nsys", "old_nsys"])


@VERSIONS
def test_the_program_gets_the_variables_that_a_hand_written_line_gives(version, request, tmp_path):
    """CUDA's driver loads nsys by one of them, which no test here can watch."""
    nsys, env = request.getfixturevalue(version), {**os.environ, "SEEN": str(tmp_path)}
    record_by_hand(nsys, tmp_path, "--trace=cuda,nvtx", *LIGHT, SEEN=str(tmp_path))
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
    options, env = ("--trace=osrt", "--steps=2:5", "--out=run"), {**os.environ, "STEP_S": "0.2"}
    torchx_prof("exec", "--nsys", nsys, *options, "--", *LIGHT, env=env)
    (report,) = Path("run").rglob("*.nsys-rep")
    with exported(report) as db:
        # Python's way to sleep depends on its version. It sleeps to a deadline, so a call can be shorter
        # than the sleep. The agent's own sleeps are far shorter still.
        sleeps = db.execute(
            "SELECT text FROM OSRT_API call JOIN StringIds ON id = nameId LEFT JOIN NVTX_EVENTS step "
            "ON text LIKE 'step %' AND call.start BETWEEN step.start AND step.end "
            "WHERE value IN ('clock_nanosleep', 'select') AND call.end - call.start >= 100e6 "
            "ORDER BY call.start"
        ).fetchall()
    assert [step for (step,) in sleeps if step] == ["step 2", "step 3", "step 4"]
    # The raw trace reaches into the steps around the window.
    assert len(sleeps) <= 7
