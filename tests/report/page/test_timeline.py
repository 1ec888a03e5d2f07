"""The page's timeline, in a real browser."""

import gzip
import json
import shlex

import pytest

from tests.needs import ROOT
from tests.report.inputs import RECORDINGS, data_parallel, repeated, report_on
from tests.report.page.reading import address, chosen_event, press
from tests.report.runs import Run
from torchx_prof import load_report
from torchx_prof.analysis.units import duration
from torchx_prof.cli.main import main
from torchx_prof.report.render.page import timeline

CANVAS = "#timeline canvas"
FIND = "#timeline input[type=search]"


def span(page):
    shown = address(page)
    return int(shown["from"]), int(shown["to"])


def painted_share(page, kind):
    """The most of one line of pixels that has this kind's colour."""
    return page.evaluate(
        """kind => {
        const canvas = document.querySelector("canvas"), {width, height} = canvas;
        const hex = getComputedStyle(canvas).getPropertyValue(`--${kind}`).trim();
        const wanted = [1, 3, 5].map(at => parseInt(hex.slice(at, at + 2), 16));
        const pixels = canvas.getContext("2d").getImageData(0, 0, width, height).data;
        const lines = Array(height).fill(0);
        for (let n = 0; n < width * height; n++)
            lines[Math.floor(n / width)] += wanted.every((value, c) => pixels[4 * n + c] === value);
        return Math.max(...lines) / (width - GUTTER);
    }""",
        kind,
    )


def test_a_finding_opens_the_culprit_beside_a_peer_with_its_place_marked(visit, straggler_page):
    page = visit(straggler_page)
    page.click("#findings a")
    assert address(page) == {"view": "timeline", "step": "10", "ranks": "1,0", "find": "data"}
    culprit, peer = page.get_attribute(CANVAS, "aria-label").split("; ")
    assert culprit.endswith("rank 1 on node1 · straggler · data: 40.3 ms") and peer.endswith(" us")
    assert painted_share(page, "phase-data") == pytest.approx(0.37, abs=0.02)
    options = page.locator("#timeline option").all_inner_texts()
    assert {"step 10 (usual)", "step 6 (distorted by the profiler)"} < set(options)
    assert sum(option.endswith("(slowest)") for option in options) == 1


def test_it_zooms_down_to_one_kernel_of_the_trace(visit):
    folder = RECORDINGS / "torch-straggler"
    events = json.loads(gzip.decompress((folder / "rank1.json.gz").read_bytes()))["traceEvents"]
    step = next(e for e in events if e.get("name") == "ProfilerStep#8" and e["cat"] == "user_annotation")
    kernels = [e for e in events if e.get("cat") == "kernel" and 0 <= e["ts"] - step["ts"] < step["dur"]]
    kernel = min((e for e in kernels if "layer_norm" in e["name"]), key=lambda e: e["ts"])
    page = visit(load_report(folder), "#view=timeline&step=8&ranks=1")
    page.fill(FIND, kernel["name"])
    press(page, FIND, "Enter")
    start, end = span(page)
    assert (start + end) / 2 == pytest.approx(1000 * (kernel["ts"] - step["ts"] + kernel["dur"] / 2), abs=3e6)
    assert end - start == pytest.approx(1500 * kernel["dur"], abs=3) and kernel["dur"] < 10
    assert chosen_event(page).startswith(duration(1000 * kernel["dur"]))
    assert chosen_event(page).endswith(f"stream {kernel['args']['stream']} · {kernel['name']}")
    assert painted_share(page, "compute") > 0.6


def test_the_mouse_and_the_keys_zoom_and_pan(visit, straggler_page):
    page = visit(straggler_page, "#view=timeline")
    box = page.locator(CANVAS).bounding_box()
    x, y = box["x"] + 400, box["y"] + 62
    page.mouse.click(x, y)
    assert chosen_event(page).endswith("rank 1, phase · data")
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.wait_for_function("() => state.has('from')")
    start, end = span(page)
    assert end - start == pytest.approx(55e6, rel=0.02)
    page.mouse.down()
    page.mouse.move(x - 100, y, steps=4)
    page.mouse.up()
    assert span(page)[0] - start == pytest.approx(100 * (end - start) / (box["width"] - 144), rel=0.01)
    press(page, CANVAS, "ArrowRight", "ArrowRight", "ArrowLeft", *["+"] * 30)
    start, end = span(page)
    assert end - start == 100
    press(page, CANVAS, "0")
    assert "from" not in address(page)


def test_two_fingers_zoom(visit, straggler_page):
    page = visit(straggler_page, "#view=timeline")
    box, session = page.locator(CANVAS).bounding_box(), page.context.new_cdp_session(page)
    for kind, apart in (("touchStart", 50), ("touchMove", 100), ("touchMove", 200)):
        points = [
            {"x": box["x"] + 600 + side * apart, "y": box["y"] + 60, "id": side + 1} for side in (-1, 1)
        ]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_function("() => state.has('to') && state.get('to') - state.get('from') < 30e6")
    start, end = span(page)
    assert end - start == pytest.approx(110e6 / 4, rel=0.05)


def test_time_outside_any_range_is_named(visit, tmp_path):
    trace = repeated(lambda trace, now: trace.range("load", now + 30, 70).kernel("k", now + 60, 40))
    page = visit(report_on(tmp_path / "job", trace))
    press(page, CANVAS, "ArrowRight")
    assert chosen_event(page) == "30.0 ms, from 0 · rank 0, ranges · outside any range"
    press(page, CANVAS, "ArrowDown")
    assert chosen_event(page) == "60.0 ms, from 0 · rank 0, GPU 0 compute · no compute"


def one_outlier(folder):
    traces = data_parallel(40, steps=8, data=lambda *cell: 51 if cell == (17, 3) else 1)
    return report_on(folder, *traces)


def test_an_outlier_in_the_heat_map_opens_in_the_timeline(visit, tmp_path):
    page = visit(one_outlier(tmp_path / "job"))
    assert page.inner_text("#ranks tbody th").startswith("rank 17")
    press(page, "#ranks .cell", "ArrowRight", "ArrowRight", "ArrowRight", "Enter")
    assert address(page)["step"] == "3" and address(page)["ranks"].startswith("17,")
    press(page, CANVAS, "ArrowRight")
    assert chosen_event(page) == "51.0 ms, from 0 · rank 17, phase · data"


def test_any_other_cell_gives_its_figures_and_a_command_that_works(visit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = visit(one_outlier(tmp_path / "a job's folder"))
    page.fill("#ranks input", "30")
    page.click("#ranks .cell >> nth=5")
    assert "rank 30 in step 5" in page.inner_text(".absent") and "compute 60.0 ms" in page.inner_text(
        ".absent"
    )
    assert main(shlex.split(page.inner_text(".command"))[1:]) == 0
    events = json.loads(gzip.decompress((tmp_path / "timeline.json.gz").read_bytes()))["traceEvents"]
    marks = {(event["pid"] - 1, event["name"][-2:]) for event in events if event.get("cat") == "step"}
    assert marks == {(int(rank), " 5") for rank in address(page)["ranks"].split(",")} and (30, " 5") in marks


def test_a_pipeline_opens_with_its_stages_in_order(visit):
    page = visit(load_report(ROOT / "tests/data/cases/pipeline-slow-stage-1"))
    first, second = page.get_attribute(CANVAS, "aria-label").split("; ")
    assert first.endswith("stage 0") and second.endswith("stage 1 · pipeline imbalance")


def test_too_many_kernels_are_bundled_and_never_shown_as_idle_time(visit, tmp_path, monkeypatch):
    def fill(trace, now):
        for n in range(400):
            trace.kernel("tiny", now + n * 0.1, 0.1)
        trace.kernel("the long one", now + 70, 30)

    monkeypatch.setattr(timeline, "MAX_EVENTS", 120)
    page = visit(report_on(tmp_path / "job", repeated(fill)))
    assert "shortest of 401 kernels are drawn in bundles" in page.inner_text("#timeline .notes")
    assert "host events of up to 1.00 us are left out" in page.inner_text("#timeline .notes")
    page.fill(FIND, "no compute")
    assert page.get_attribute(CANVAS, "aria-label").endswith("no compute: 30.0 ms")
    page.fill(FIND, "long one")
    assert page.get_attribute(CANVAS, "aria-label").endswith("long one: 30.0 ms")


def test_a_rank_whose_trace_is_gone_is_drawn_from_its_summary(visit, tmp_path):
    run = Run(tmp_path / "run", 2).fill(data_parallel(2, data=lambda rank, step: 1 + 30 * rank))
    next(run.path.glob("*/*/traces/rank1.*")).unlink()
    page = visit(load_report(run.path), "#step=2")
    notes = page.inner_text("#timeline .notes")
    assert "Rank 1 is drawn from its summary" in notes and "No such file" in notes and "Rank 0" not in notes
    press(page, CANVAS, "ArrowRight")
    assert chosen_event(page) == "31.0 ms, from 0 · rank 1, ranges · data"
    assert painted_share(page, "compute") == pytest.approx(60 / 93, abs=0.02)
