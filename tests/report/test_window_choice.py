"""Which files are windows of one rank, how windows are numbered, and `--window`."""

import gzip
import json
import shutil

import pytest

from tests.needs import ROOT
from tests.report.inputs import MS, Kineto
from tests.report.runs import Run
from torchx_prof.cli.main import main
from torchx_prof.errors import BadInput
from torchx_prof.report.api import load_report


def window(first, rank=None, length=10, **more):
    """Two steps from `first`, a second apart from those of the next window."""
    trace = Kineto(rank, **more)
    for step in (first, first + 1):
        start = 100 * first + (step - first) * length
        trace.step(step, start, length).kernel("k", start, length)
    return trace


def layout(report):
    """Per rank, each window's number and first step."""
    return {r.rank: [(w.index, w.steps[0].step) for w in r.windows] for r in report.loaded.ranks}


def statuses(report):
    return [rank.status for rank in report.ranks]


@pytest.fixture
def run(tmp_path):
    """Rank 1 was cut in window 3, and rank 2 never recorded it."""
    run = Run(tmp_path / "run", 3)
    first = [run.window(rank, window(0, rank), index=0) for rank in range(3)]
    run.rank(0, first[0], run.window(0, window(10, 0, 20), index=3))
    cut = run.window(1, window(10, 1, 20), index=3, status="partial", reason="cancelled")
    run.rank(1, first[1], cut, status="partial", reason="cancelled")
    run.add_file(first[0], 0, "nvml", "nvml.json", {"format": 1})
    return run.rank(2, first[2])


def test_the_two_windows_case_is_one_rank():
    assert layout(load_report(ROOT / "tests/data/cases/two-windows")) == {0: [(0, 0), (1, 10)]}


@pytest.mark.parametrize(
    "name",
    ["worker{rank}.17000000{step:05}.pt.trace.json", "trace_{step}_gpu{rank}.json", "n{rank}/{step}.json"],
)
@pytest.mark.parametrize("pid", [lambda rank: 1, lambda rank: 50 + rank], ids=["containers", "own ids"])
def test_files_of_ranks_by_windows_without_rank_numbers(tmp_path, name, pid):
    for rank in range(3):
        for step in (0, 10):
            trace = window(step, length=10 + rank, pid=pid(rank), clock=5000 * rank)
            trace.write(tmp_path / name.format(rank=rank, step=step))
    report = load_report(tmp_path)
    assert layout(report) == {rank: [(0, 0), (1, 10)] for rank in range(3)}
    assert [rank.compute_ns for rank in report.ranks] == [40 * MS, 44 * MS, 48 * MS]


def test_files_that_could_be_ranks_or_windows_get_a_note(tmp_path):
    window(0).write(tmp_path / "a.json")
    window(0, clock=5000).write(tmp_path / "b.json")
    report = load_report(tmp_path)
    assert layout(report) == {0: [(0, 0)], 1: [(0, 0)]}
    assert "a.json and b.json count as two ranks" in report.notes[0]


def test_windows_are_numbered_by_their_steps_whatever_the_clocks(tmp_path):
    for rank, firsts in enumerate([(10, 30), (0, 30), (20,)]):
        for first in firsts:
            window(first, rank, clock=9000 * rank).write(tmp_path / f"{rank}-{first}.json")
    assert layout(load_report(tmp_path)) == {0: [(1, 10), (3, 30)], 1: [(0, 0), (3, 30)], 2: [(2, 20)]}


def test_windows_with_equal_steps_are_told_apart_by_time(tmp_path):
    for name, rank, clock in (("a", 0, 0), ("b", 0, 500), ("c", 1, 500)):
        window(0, rank, clock=clock).write(tmp_path / f"{name}.json")
    assert layout(load_report(tmp_path)) == {0: [(0, 0), (1, 0)], 1: [(1, 0)]}


def test_one_window_of_loose_files(tmp_path):
    files = [
        window(first, rank).write(tmp_path / f"{rank}-{first}.json")
        for rank, first in ((0, 0), (0, 10), (1, 10))
    ]
    files[1].write_bytes(files[1].read_bytes()[:-30])
    first, second = (load_report(files, window=index) for index in (0, 1))
    assert (layout(first), statuses(first)) == ({0: [(0, 0)], 1: []}, ["complete", "missing"])
    assert (layout(second), statuses(second)) == ({0: [(1, 10)], 1: [(1, 10)]}, ["partial", "complete"])
    with pytest.raises(BadInput, match=r"--window is 2.*windows 0-1"):
        load_report(files, window=2)


def test_one_window_of_a_run_has_its_own_statuses(run):
    assert layout(load_report(run.path)) == {0: [(0, 0), (3, 10)], 1: [(0, 0), (3, 10)], 2: [(0, 0)]}
    first, last = (load_report(run.path, window=index) for index in (0, 3))
    assert (first.step_ns, statuses(first)) == (10 * MS, 3 * ["complete"])
    assert (last.step_ns, statuses(last)) == (20 * MS, ["complete", "partial", "missing"])
    with pytest.raises(BadInput, match=r"--window is 1.*windows 0, 3"):
        load_report(run.path, window=1)


def test_a_window_comes_from_the_attempt_that_has_it(run):
    later = Run(run.path, 3, attempt=1)
    later.rank(0, later.window(0, window(50, 0), index=0))
    assert [load_report(run.path, window=index).loaded.attempt for index in (0, 3)] == [1, 0]


def test_a_folder_inside_a_run_is_that_part_of_the_run(run):
    assert load_report(run.attempt.path).to_json() == load_report(run.path).to_json()
    folder = run.attempt.path / "window-3"
    assert load_report(folder).to_json() == load_report(run.path, window=3).to_json()
    with pytest.raises(BadInput, match=r"--window is 0, and .* is of window 3"):
        load_report(folder, window=0)


def test_parts_of_a_run_that_were_copied_away_count_each_rank_once(run, tmp_path):
    copy = shutil.copytree(run.attempt.path, tmp_path / "copy")
    (copy / "end.json").write_text("{}")
    assert layout(load_report(copy)) == {0: [(0, 0), (1, 10)], 1: [(0, 0), (1, 10)], 2: [(0, 0)]}
    once = {rank: [(0, 0)] for rank in range(3)}
    assert layout(load_report(copy / "window-0")) == once
    assert layout(load_report(sorted(copy.glob("window-0/*/*")))) == once
    assert main(["timeline", str(copy / "window-0"), "-o", str(tmp_path / "t.json")]) == 0
    next(copy.glob("window-0/data/rank1*")).write_bytes(b"damaged")
    assert layout(load_report(copy / "window-0")) == once


def test_a_trace_beside_its_packed_copy_counts_once(tmp_path):
    plain = window(0).write(tmp_path / "t.json")
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(plain.read_bytes()))
    assert layout(load_report(tmp_path)) == {0: [(0, 0)]}


def test_every_command_takes_a_window(run, tmp_path, capsys):
    path, out = str(run.path), tmp_path / "t.json"
    assert [main(["report", path, *option]) for option in ([], ["--window", "0"], ["--window", "7"])] == [
        1,
        0,
        2,
    ]
    assert "Choose among windows 0, 3" in capsys.readouterr().err
    assert main(["diff", path, path, "--window", "0"]) == 0
    assert main(["timeline", path, "--window", "0", "-o", str(out)]) == 0
    events = json.loads(out.read_text())["traceEvents"]
    assert {event["name"] for event in events if event.get("cat") == "step"} == {"step 0", "step 1"}


@pytest.mark.parametrize(
    ("paths", "message"), [([], "nothing to report"), ([3], "3 is not a file"), (None, "None is")]
)
def test_a_bad_list_of_paths(paths, message):
    with pytest.raises(BadInput, match=message):
        load_report(paths)
