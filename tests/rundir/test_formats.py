"""Run folders as released versions wrote them, less their traces. They must open unchanged, always."""

import shutil

import pytest

from tests.needs import ROOT
from tests.report.runs import Run
from torchx_prof import Job, load_report

RUNS = ROOT / "tests" / "data" / "runs"
# What that release made of traces that are among the tests' data.
SUMMARIES = RUNS / "format-1-summaries"


def test_format_1():
    job = Job(RUNS / "format-1")
    status = job.status()
    assert (status.state, status.exit_code) == ("SUCCEEDED", 0)
    assert [rank.status for rank in status.ranks] == ["partial"] * 3 + ["not_profiled"]
    report = job.report().to_json()
    steps = [[step["step"] for step in rank["steps"]] for rank in report["ranks"]]
    assert steps == [[3, 4, 5, 6, 15, 16, 17, 18, 19]] * 3 + [[]]
    assert {row["layer"] for row in report["tensor_stats"]} == {"0"}


def test_summaries_of_format_1_still_name_a_straggler():
    report = load_report(SUMMARIES / "torch-straggler")
    (straggler,) = report.stragglers
    assert (straggler.rank, straggler.before_range) == (1, "DistributedDataParallel.forward")
    assert straggler.delay_ns_per_step == pytest.approx(40_000_000, rel=0.15)
    assert [(rank.kernel_count, len(rank.steps), rank.phases) for rank in report.ranks] == [
        (3125, 5, None)
    ] * 2


def test_a_pipeline_of_format_1_is_judged_by_its_traces_or_not_at_all(tmp_path):
    run, windows = Run(tmp_path, 2), []
    for rank in range(2):
        windows.append(run.window(rank, ROOT / f"tests/data/cases/pipeline-slow-stage-1/rank{rank}.json"))
        shutil.copy(
            SUMMARIES / f"pipeline-slow-stage-1/rank{rank}.summary.json.gz", run.file(windows[-1], "summary")
        )
        run.rank(rank, windows[-1])
    assert [(f.kind, f.ranks) for f in load_report(tmp_path).findings][-1] == ("pipeline_imbalance", [1])
    for window in windows:
        run.file(window, "trace").unlink()
    report = load_report(tmp_path)
    assert (report.complete, report.stragglers) == (True, [])
    assert any("lack sends and receives" in note for note in report.notes)
    assert "gradient" not in str(report)
