"""Run folders as released versions wrote them, less their traces. They must open unchanged, always."""

from tests.needs import ROOT
from torchx_prof import Job

RUNS = ROOT / "tests" / "data" / "runs"


def test_format_1():
    job = Job(RUNS / "format-1")
    status = job.status()
    assert (status.state, status.exit_code) == ("SUCCEEDED", 0)
    assert [rank.status for rank in status.ranks] == ["partial"] * 3 + ["not_profiled"]
    report = job.report().to_json()
    steps = [[step["step"] for step in rank["steps"]] for rank in report["ranks"]]
    assert steps == [[3, 4, 5, 6, 15, 16, 17, 18, 19]] * 3 + [[]]
    assert {row["layer"] for row in report["tensor_stats"]} == {"0"}
