"""What the page keeps of a job that is too large for it, in a real browser."""

import pytest

from benchmarks.report_runs import RunShape, make_run
from tests.report.inputs import Kineto, data_parallel, repeated
from tests.report.page.reading import press, table
from tests.report.runs import Run
from torchx_prof import load_report
from torchx_prof.report.render.html import MAX_BYTES
from torchx_prof.rundir.tensor_stats import Key, Moments, write_file

LARGE = RunShape(1024, gpu_metrics=True)
HOST = "gpu-h200-rack17-shelf04-node0096.cluster.internal"


@pytest.fixture(scope="module")
def large_page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    make_run(folder / "run", LARGE)
    load_report(folder / "run").write_html(folder / "page.html")
    assert (folder / "page.html").stat().st_size < MAX_BYTES
    return folder / "page.html"


def test_one_straggler_of_1024_stands_out_and_any_rank_can_be_found(visit, large_page):
    page = visit(large_page)
    first = page.locator("#ranks tbody tr").first
    assert first.locator("th").text_content() == f"rank {LARGE.straggler} node0096straggler"
    assert first.bounding_box()["height"] > 16
    assert first.locator(".hot").count() == page.locator("#ranks .hot").count() == 5
    assert page.inner_text("#ranks .label") == f"rank {LARGE.straggler}"
    for words, ranks in {"100": [100], "node0127": range(1016, 1024), "8-11": range(8, 12), "zz": []}.items():
        page.fill("#ranks input", words)
        assert sorted(int(row[0].split()[1]) for row in table(page, "#ranks")) == list(ranks)


def test_the_averages_of_1024_ranks_are_a_few_keys_away(visit, large_page):
    page, stops = visit(large_page), []
    while "averages" not in stops and len(stops) < 100:
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.closest('section, header, nav').id"))
    assert stops.count("ranks") <= 7 and len(stops) < 65
    press(page, "nav a:text('Averages')", "Enter", "Tab")
    assert page.evaluate("document.activeElement.ariaLabel") == "Table"


def test_the_stragglers_gpu_is_kept_of_1024_and_the_others_are_accounted_for(visit, large_page):
    page = visit(large_page)
    assert page.input_value("#metrics select") == f"node0096 GPU 1, rank {LARGE.straggler}"
    charted = page.locator("#metrics option").count()
    assert f"The charts have {charted} of 1,024 GPUs" in page.inner_text("#metrics .notes")
    page.fill("#metrics input[type=search]", "node0077")
    assert len(table(page, "#metrics")) == 8


def test_gpu_metrics_have_step_marks_and_no_line_across_a_gap(visit, tmp_path):
    # Samples are 50 ms apart, from the first step's start, and the third step has none.
    trace = repeated(lambda trace, now: trace.kernel("k", now, 900), length=1000)
    run = Run(tmp_path / "run", 1).with_nvml(trace, sm_active_pct=[80] * 40 + [None] * 20 + [20] * 21)
    page = visit(load_report(run.path))
    plot = page.locator("#metrics .plot").bounding_box()

    def place(box, edge=0):
        return (box["x"] + edge * box["width"] - plot["x"]) / plot["width"]

    marks = page.locator("#metrics .mark")
    assert marks.all_inner_texts() == ["0", "1", "2", "3"]
    assert [place(mark.bounding_box()) for mark in marks.all()] == pytest.approx(
        [0, 0.25, 0.5, 0.75], abs=0.01
    )
    gap = max(
        (band.bounding_box() for band in page.locator("#metrics .band").all()), key=lambda b: b["width"]
    )
    assert [place(gap), place(gap, 1)] == pytest.approx([0.5, 0.75], abs=0.02)
    crosses = "path => Array.from({length: 1000}, (_, y) => path.isPointInStroke({x: 620, y})).includes(true)"
    assert not page.locator("#metrics path").evaluate(crosses)
    assert page.locator("#metrics path").evaluate(crosses.replace("620", "300"))
    assert "no samples" in page.inner_text("#metrics .legend")


def test_the_only_non_finite_gradient_survives_the_cap(visit, tmp_path):
    run = Run(tmp_path / "run", 1)
    window = run.window(0, *data_parallel(1))
    rows = {Key(s, f"layer{n}", "gradient"): Moments(9, max=1) for s in range(50) for n in range(100)}
    rows[Key(31, "layer77", "gradient")] = Moments(8, non_finite=1)
    write_file(run.add_file(window, 0, "tensors", "t.json", b""), ["max"], rows)
    page = visit(load_report(run.rank(0, window).path))
    assert table(page, "#tensors")[0][:4] == ["layer77", "gradient", "31", "1"]
    assert "of 5,000 rows. This page holds 2,000: non-finite ones first" in page.inner_text(
        "#tensors .counted"
    )
    assert page.inner_text("#problems").endswith("The first is the gradient of layer77 in step 31.")


def test_3_profiled_ranks_of_256_fill_the_map(visit, tmp_path):
    run, traces = Run(tmp_path / "run", 256), iter(data_parallel(3))
    for rank in range(256):
        if rank in (0, 100, 255):
            run.rank(rank, run.window(rank, next(traces)), host=f"{rank}-{HOST}")
        else:
            run.rank(rank, status="not_profiled", reason="`ranks` leaves it out")
    page = visit(load_report(run.path))
    rows = table(page, "#ranks")
    assert [row[0] for row in rows[:3]] == [f"rank {rank} {rank}-{HOST}" for rank in (0, 100, 255)]
    assert [len(row) for row in rows[:4]] == [6, 6, 6, 2] and rows[3][1] == "`ranks` leaves it out"
    assert "3 of 256 ranks have a trace" in page.inner_text("#ranks .notes")
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.locator("#ranks .rank").first.evaluate("label => label.scrollWidth <= label.clientWidth")


def test_an_empty_rank_says_why(visit, tmp_path):
    run = Run(tmp_path / "run", 2).fill(data_parallel(1))
    window = run.window(1, Kineto(1), status="empty")
    page = visit(load_report(run.rank(1, window, status="empty", reason="its trace holds no events").path))
    assert table(page, "#ranks")[1] == ["rank 1 node1empty", "its trace holds no events"]
    page.evaluate("location.hash = 'view=timeline&ranks=0,1'")
    assert page.inner_text(".absent p").endswith(": its trace holds no events.")
