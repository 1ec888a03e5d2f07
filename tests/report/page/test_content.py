"""What goes into the page, without a browser."""

import html
import re
from unittest import mock
from urllib.parse import parse_qsl

import pytest

from tests.needs import ROOT
from tests.report.inputs import data_parallel, report_on
from tests.report.large import load_as_large
from tests.report.page.reading import data_of, logged_run
from tests.report.runs import Run
from torchx_prof import load_report
from torchx_prof.report.render.html import write_html
from torchx_prof.report.render.page import timeline
from torchx_prof.report.render.page.choice import choose
from torchx_prof.workers import closing_report

CASES = [*sorted((ROOT / "tests/data/cases").iterdir()), ROOT / "tests/data/runs/format-1"]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.name)
def test_every_finding_leads_to_a_view_that_holds_its_evidence(tmp_path, path):
    report = load_report(path)
    report.write_html(page := tmp_path / "page.html")
    text, drawn = page.read_text(), data_of(page)["timeline"]
    links = [re.findall('href="#(.*?)"', part) for part in re.findall('<p class="links">(.*?)</p>', text)]
    assert len(links) == len(report.findings) and all(links)
    for link in (dict(parse_qsl(html.unescape(link))) for own in links for link in own):
        assert f'<section id="{link["view"]}"' in text
        if link["view"] == "timeline":
            (step,) = (step for step in drawn["steps"] if step["id"] == link["step"])
            assert set(link["ranks"].split(",")) <= step["ranks"].keys()


def test_the_timeline_holds_every_kernel_of_its_steps(straggler, straggler_page):
    drawn = data_of(straggler_page)["timeline"]
    for rank in straggler.ranks:
        for step, told in zip(drawn["steps"], rank.steps, strict=True):
            lane = next(lane for lane in step["ranks"][str(rank.rank)]["lanes"] if "compute" in lane["label"])
            kinds = [drawn["names"][name][1] for name in lane["name"]]
            computed = sum(ns for ns, kind in zip(lane["length"], kinds, strict=True) if kind == "compute")
            assert computed == pytest.approx(told.compute_ns, rel=0.01)


def test_a_long_window_keeps_its_odd_step(tmp_path):
    traces = data_parallel(2, steps=450, data=lambda *cell: 41 if cell == (1, 333) else 1)
    report_on(tmp_path / "job", *traces).write_html(page := tmp_path / "page.html")
    data = data_of(page)
    assert 333 in [step["number"] for step in data["ranks"]["steps"]]
    assert data["ranks"]["notes"][0].startswith("This view shows 200 of 450 steps")
    assert {step["number"]: step["why"] for step in data["timeline"]["steps"]}[333] == "slowest"


def test_a_long_run_keeps_its_one_stall(tmp_path):
    load_report(logged_run(tmp_path / "run", steps=2000)).write_html(page := tmp_path / "page.html")
    history = data_of(page)["history"]
    assert len(history["usual"]) <= 600 and "mean of up to 4 steps" in history["notes"][0]
    assert max(history["long"], key=lambda point: point[1])[0] == 100


def test_a_large_job_keeps_the_logs_of_the_ranks_that_findings_name(tmp_path):
    load_as_large(logged_run(tmp_path / "run")).write_html(page := tmp_path / "page.html")
    data = data_of(page)
    assert data["history"]["rank"] == 1 and data["memory"][0]["lines"][0][0] == 2


def test_the_line_of_step_times_breaks_at_a_window(tmp_path):
    load_report(logged_run(tmp_path / "run", profiled=range(20, 30))).write_html(
        page := tmp_path / "page.html"
    )
    history = data_of(page)["history"]
    assert [point[0] for point in history["usual"] if point[2:]] == [history["profiled"][-1][2]] == [30]


def test_traces_past_the_limit_are_not_read_and_the_culprits_comes_first(tmp_path):
    run = Run(tmp_path / "run", 2).fill(data_parallel(2, data=lambda rank, step: 1 + 30 * rank))
    room = next(run.path.glob("*/*/traces/rank1.*")).stat().st_size
    write_html(load_report(run.path), page := tmp_path / "page.html", trace_bytes=room)
    scenes = data_of(page)["timeline"]["steps"][0]["ranks"]
    assert scenes["1"]["coarse"] is None and "that it may read" in scenes["0"]["coarse"]


def test_an_export_that_hangs_costs_only_the_single_events(tmp_path, straggler, monkeypatch):
    (stuck := tmp_path / "nsys").write_text("#!/bin/sh\nexec sleep 600\n")
    stuck.chmod(0o755)
    monkeypatch.setattr(straggler.loaded, "nsys", str(stuck))
    write_html(straggler, page := tmp_path / "page.html", export_s=0.1)
    assert "did not end within 0.1 s" in data_of(page)["timeline"]["steps"][0]["ranks"]["1"]["coarse"]


def test_a_page_that_fails_at_the_end_of_a_job_does_not_cost_the_verdict(tmp_path, capfd, monkeypatch):
    run = Run(tmp_path / "run", 2).fill(data_parallel(2, data=lambda rank, step: 1 + 30 * rank))
    (run.path / "report.html").mkdir()
    with mock.patch.object(closing_report.gc, "disable"):
        closing_report.main(str(run.path), "0")
        printed = capfd.readouterr().out
        assert printed.startswith("Rank 1 on node1 holds up") and "there is no page: " in printed
        (run.path / "report.html").rmdir()
        monkeypatch.setattr(timeline, "read_traces", mock.Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            closing_report.main(str(run.path), "0")
    assert capfd.readouterr().out.startswith("Rank 1 on node1 holds up")
    assert not list(run.path.glob("*report*"))


def test_a_choice_takes_the_unusual_and_fills_up_evenly():
    assert choose(range(100), 6, ([77, 500, 77, 3, 4], 2)) == [0, 3, 25, 50, 74, 77]
    assert choose(range(3), 6, ([2], 1)) == [0, 1, 2]
