"""Where tests run nsys with no supervisor, they make up for its rare faults themselves."""

import sys
from pathlib import Path

import pytest

from tests.support.by_hand import record_by_hand
from tests.support.faulty_nsys import CRASHES, GIVES_UP, failing_at_first, with_importer
from tests.support.runs import nvtx_names

ENDS_WITH_ITS_WINDOW = "import os, torchx_prof\nfor _ in range(4): torchx_prof.step()\nos._exit(0)"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("steps", "fault", "marked"),
    [
        ("2:4", {"before": "sleep 2"}, [2, 3]),
        ("2:4", {"after": CRASHES}, [2, 3]),
        ("all", {"after": GIVES_UP}, [1, 2, 3]),
    ],
    ids=["dropped", "crashed", "given-up"],
)
def test_a_window_is_read_though_nsys_did_not_import_it(start, nsys, steps, fault, marked):
    rank = start(ENDS_WITH_ITS_WINDOW, steps=steps, nsys=with_importer(nsys, **fault)).wait()
    assert [trace.steps for trace in rank.traces()] == [marked]


def test_nsys_is_started_again_if_it_never_launched_the_program(start, nsys):
    script = failing_at_first(nsys, "*--output=*train.py")
    rank = start(ENDS_WITH_ITS_WINDOW, steps="2:4", nsys=script).wait()
    assert Path("failed").exists()
    assert rank.sent("closed", "steps") == [[2, 4]]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [CRASHES, GIVES_UP], ids=["crashed", "given-up"])
def test_a_recording_by_hand_is_whole_though_its_first_import_fails(nsys, tmp_path, fault):
    program = [sys.executable, "-c", "import nvtx; nvtx.end_range(nvtx.start_range('work'))"]
    report = record_by_hand(with_importer(nsys, after=fault), tmp_path, "--trace=nvtx", *program)
    assert nvtx_names(report) == ["work"]
