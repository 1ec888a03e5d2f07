"""nsys turns its raw stream into a report with a program of its own, which may fail, dawdle or be absent."""

import runpy
from pathlib import Path

import pytest

from tests.needs import ROOT
from tests.support.cluster import eventually
from tests.support.faulty_nsys import (
    CRASHES,
    GIVES_UP,
    failing_at_first,
    importer_of,
    with_importer,
    without_importer,
)
from tests.support.runs import LIGHT, WAIT_S, captured, run, steps_in, succeeded, torchx_prof
from torchx_prof import Profile, submit


def start(env=None, scheduler="local_cwd", **options):
    return submit(LIGHT, env=env, profile=Profile(**options), scheduler=scheduler)


@pytest.mark.parametrize(
    ("version", "failure", "times"),
    [("nsys", GIVES_UP, 2), ("nsys", CRASHES, 1), ("old_nsys", GIVES_UP, 1)],
    ids=["gives-up-twice", "crashes", "old-nsys"],
)
def test_a_failed_import_is_tried_again(version, failure, times, request):
    nsys = with_importer(request.getfixturevalue(version), after=failure, times=times)
    job = start(steps="1:3,5:6", nsys=nsys)
    assert succeeded(job).ranks[0].status == "complete"
    assert [captured(job.run_dir, window=window) for window in (0, 1)] == [{0: [1, 2]}, {0: [5]}]
    assert not list(job.run_dir.rglob("*.qdstrm"))
    assert [step["step"] for step in job.report().to_json()["ranks"][0]["steps"]][:2] == [1, 2]


def test_the_second_try_does_not_wait_for_the_program_to_end(nsys):
    job = start({"HOLD": "5:go"}, steps="1:3", nsys=with_importer(nsys, after=GIVES_UP))
    try:
        eventually(lambda: job.status().ranks[0].settled)
        assert captured(job.run_dir) == {0: [1, 2]}
    finally:
        Path("go").touch()
    assert succeeded(job).ranks[0].status == "complete"


def test_an_import_with_non_fatal_errors_is_kept_with_a_note(nsys):
    job = start(steps="1:3", nsys=with_importer(nsys, after="exit 3", times=99))
    (note,) = succeeded(job).ranks[0].notes
    assert "may lack events" in note
    assert captured(job.run_dir) == {0: [1, 2]}


@pytest.mark.parametrize("importer", ["absent", "broken"])
def test_without_a_working_importer_the_raw_streams_are_kept(cluster, nsys, importer):
    copy = without_importer(nsys) if importer == "absent" else with_importer(nsys, after=GIVES_UP, times=99)
    job = start(steps="1:3,5:6", nsys=copy)
    assert "importer is missing or failed" in succeeded(job).ranks[0].reason
    for number, stream in enumerate(sorted(job.run_dir.rglob("rank0.*.qdstrm"))):
        run(importer_of(nsys), "--input-file", stream, "--output-file", f"saved{number}.nsys-rep")
    assert [steps_in(path) for path in sorted(Path().glob("saved*"))] == [[1, 2], [5]]
    assert "importer is missing" in torchx_prof("doctor", "--nsys", copy, code=1).stdout


@pytest.mark.parametrize("second_term", [False, True])
def test_a_cancel_waits_for_an_import_that_outlasts_the_program(cluster, nsys, second_term):
    slow = with_importer(nsys, before="until [ -e go ]; do sleep 0.1; done; sleep 2")
    job = start({"HOLD": "5:never"}, "slurm", steps="all", nsys=slow)
    eventually(Path("never.0.0").exists)
    job.cancel()
    eventually(Path("imports").exists)
    if second_term:
        # srun sends one when the first rank has saved its profile and ended.
        cluster.inside("kill", "-TERM", *cluster.inside("pgrep", "--full", "[n]sys stop").split())
    eventually(lambda: job.status().ranks[0].state != "running")
    Path("go").touch()
    assert job.wait(WAIT_S).ranks[0].status == "partial"
    assert captured(job.run_dir) == {0: [1, 2, 3, 4]}
    assert cluster.leftovers() == {}


@pytest.mark.parametrize("importer", ["slow", "outlived"])
def test_a_program_that_ends_while_an_early_window_is_imported_keeps_it(nsys, importer):
    """nsys ends with the program, and does not wait for an import in its `async` mode."""
    half = 'truncate --size=1000 "$4"; sleep 20' if importer == "outlived" else ":"
    copy = with_importer(nsys, before="sleep 2" if importer == "slow" else ":", after=half)
    job = start(steps="5:8,50:51", nsys=copy)
    assert [window.status for window in succeeded(job).ranks[0].windows] == ["complete", "missing"]
    assert captured(job.run_dir) == {0: [5, 6, 7]}


def test_the_benchmarks_hand_written_line_outlasts_a_failed_start_and_a_slow_import(nsys):
    """It has no keeper, so in the `async` mode it would end with no report, and the benchmark with it."""
    run_job = runpy.run_path(str(ROOT / "benchmarks" / "overhead.py"))["run_job"]
    faulty = failing_at_first(with_importer(nsys, before="sleep 5", times=3), "*by_hand*")
    run_job("by hand", "launch-bound", 10, str(faulty), Path.cwd())
    assert Path("failed").exists()
    assert steps_in(Path("report.nsys-rep")) == list(range(10, 20))
