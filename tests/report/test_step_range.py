import json
import shutil

import pytest

from tests.report.inputs import MS, RECORDINGS, Kineto, report_on, rows, write_job
from tests.report.runs import Run
from torchx_prof.cli.main import main
from torchx_prof.errors import BadInput
from torchx_prof.report.api import load_report


def server(rank=0, category="user_annotation"):
    """One profiler step holds three of the server's, each with a nested match and on its own thread."""
    trace = Kineto(rank).step(9, 0, 100)
    for step in range(3):
        trace.add(category, f"execute_context_{40 + step}(8)", 30 * step, 20, tid=20 + step)
        trace.add(category, "execute_model", 30 * step + 1, 5, tid=20 + step).kernel("k", 30 * step + 2, 15)
    return trace


def steps(report):
    return [(step.step, step.duration_ns // MS) for step in report.ranks[0].steps]


@pytest.mark.parametrize("category", ["user_annotation", "cpu_op"])
@pytest.mark.parametrize(
    ("pattern", "first"),
    [
        ("execute_", 0),
        (r"context_(\d+)", 40),
        (r"(execute)_context", 0),
        (r"\((\d+)\)", 0),
        (r"(x)?context", 0),
    ],
)
def test_the_ranges_that_match_are_the_steps(tmp_path, category, pattern, first):
    report = report_on(tmp_path, server(category=category), step_range=pattern)
    assert steps(report) == [(first + n, 20) for n in range(3)]
    assert rows(report.ranks[0], "kernels")["k"].per_step_ns == 15 * MS


def test_the_programs_own_marks_can_replace_the_profilers(tmp_path):
    trace = Kineto().step(0, 0, 100).range("step 5", 0, 30).range("step 6", 30, 30)
    assert steps(report_on(tmp_path, trace, step_range=r"^step (\d+)")) == [(5, 30), (6, 30)]


def test_an_nsys_reports_ranges_can_be_the_steps(nsys):
    report = load_report(RECORDINGS / "nsys-straggler/rank1.nsys-rep", nsys=nsys, step_range="^backward$")
    assert [step.step for step in report.ranks[0].steps] == list(range(10))


def test_a_run_reads_its_traces_again(tmp_path):
    run = Run(tmp_path, 1)
    run.rank(0, run.window(0, server(), steps=[9]))
    assert steps(load_report(tmp_path)) == [(9, 100)]
    assert steps(load_report(tmp_path, step_range="context")) == [(0, 20), (1, 20), (2, 20)]
    shutil.rmtree(run.attempt.path / "window-0/traces")
    with pytest.raises(BadInput, match="needs the traces"):
        load_report(tmp_path, step_range="context")


def test_a_rank_without_a_match_is_named(tmp_path):
    report = report_on(tmp_path, server(), Kineto(1).kernel("k", 0, 100), step_range="context")
    assert "matches nothing in 1 file, such as trace1.json" in report.notes[0]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(", "--step-range '(' is not a regular expression"),
        ("decode", "such as 'ProfilerStep#9', 'execute_context_40(8)', 'execute_model'."),
    ],
)
def test_a_bad_pattern_is_explained(tmp_path, capsys, pattern, message):
    assert main(["report", str(write_job(tmp_path, [server()])), "--step-range", pattern]) == 2
    assert message in capsys.readouterr().err


def test_diff_and_timeline_follow_the_steps(tmp_path, capsys):
    job, out = str(write_job(tmp_path / "job", [server()])), tmp_path / "t.json"
    assert main(["diff", job, job, "--step-range", "context"]) == 0
    assert "20.0 ms" in capsys.readouterr().out
    assert main(["timeline", job, "-o", str(out), "--step-range", "context", "--steps", "1"]) == 0
    names = [event["name"] for event in json.loads(out.read_text())["traceEvents"] if event["ph"] == "X"]
    assert sorted(names) == ["cudaLaunchKernel", "execute_context_41(8)", "execute_model", "k", "step 1"]
