"""The page's figures are those of `--json`, in a real browser."""

import json

import pytest

import torchx_prof
from tests.report.inputs import RECORDINGS, data_parallel, report_on, write_job
from tests.report.page.reading import address, logged_run, press, table
from torchx_prof import load_report
from torchx_prof.analysis.units import duration, size
from torchx_prof.cli.main import main

PARTS = {"compute": "compute_ns", "exposed communication": "exposed_comm_ns", "idle": "idle_ns"}


def printed_json(capsys, *words):
    main([*map(str, words), "--json"])
    return json.loads(capsys.readouterr().out)


def in_ns(text):
    figure, _, unit = text.partition(" ")
    return float(figure) * {"s": 1e9, "ms": 1e6, "us": 1e3, "ns": 1, "": 0}[unit]


@pytest.mark.parametrize("name", ["nsys-straggler", "torch-straggler"])
def test_a_real_recording(visit, tmp_path, capsys, nsys, name):
    told = printed_json(capsys, "report", RECORDINGS / name, "--nsys", nsys, "--html", tmp_path / "page.html")
    page, job = visit(tmp_path / "page.html"), told["job"]
    worth = [
        f["lost_ns_per_step"] if f["saves_ns_per_step"] is None else f["saves_ns_per_step"]
        for f in told["findings"]
    ]
    assert page.locator(".saving b").all_text_contents() == list(map(duration, worth))
    assert page.locator(".saving small:first-child").all_text_contents() == [
        "costs" if finding["saves_ns_per_step"] is None else "a fix saves" for finding in told["findings"]
    ]

    for figure, key in {"step time": "duration_ns", **PARTS}.items():
        page.select_option("#ranks .figure", figure)
        shown = [in_ns(cell) for row in table(page, "#ranks") for cell in row[1:]]
        assert shown == pytest.approx(
            [step[key] for rank in told["ranks"] for step in rank["steps"]], rel=0.005
        )

    phases, parts = (
        page.locator("#phases figure").nth(n).locator(".legend").all_inner_texts() for n in (0, 1)
    )
    for legend, expected in zip(phases, (job, told["ranks"][1], told["ranks"][0]), strict=True):
        assert legend.split("\n") == [
            f"{name} {duration(ns)}" for name, ns in expected["phases"].items() if ns
        ]
    assert {f"{name} {duration(job[key])}" for name, key in PARTS.items()} < set(parts[0].split("\n"))

    assert {(row[2], row[4], row[5]) for row in table(page, "#collectives")} == {
        (size(row["bytes"]), duration(row["transfer_ns"]), duration(row["wait_ns"]))
        for row in told["collectives"]
    }
    page.click("#averages .more")
    kernels = job["averages"]["kernels"]
    assert [(row[0], row[2]) for row in table(page, "#averages")] == [
        (k["name"], f"{k['count']:,}") for k in kernels
    ]
    assert [in_ns(row[1]) for row in table(page, "#averages")] == pytest.approx(
        [k["per_step_ns"] for k in kernels], rel=0.005
    )
    for metrics in told["ranks"][0]["gpu_metrics"]:
        assert f"SMs {metrics['sm_active_pct']:.1f}%" in page.inner_text("#metrics")
    if job["compute"]:
        assert f"{job['compute']['tflops_per_gpu']:g} TFLOP/s" in page.inner_text("#compute")
        assert len(table(page, "#compute")) == len(job["compute"]["operators"] + job["compute"]["shapes"])


def test_the_whole_run_with_its_window_spike_slowdown_and_leak(visit, tmp_path):
    report = load_report(logged_run(tmp_path / "run"))
    page, told = visit(report), report.to_json()
    history, kinds = told["history"], [finding["kind"] for finding in told["findings"]]
    assert f"400 steps, median {duration(history['median_step_ns'])}" in page.inner_text("#history")
    page.click(f"#findings article >> nth={kinds.index('spikes')} >> a")
    assert address(page) == {"view": "history"}
    press(page, "#history .plot", "ArrowUp")
    assert page.inner_text("#history .readout") == "step 100: 4.10 s (long steps)"
    pause = history["pauses"][0]
    assert table(page, "#history")[0][:2] == [pause["source"], "rank 1"] and pause["longest_step"] == 100

    plot = page.locator("#history .plot").bounding_box()
    assert page.inner_text("#history figcaption b").startswith("Step time on rank 1")
    for band, (first, end) in {"window": (0, 5), "slow": (250, 400)}.items():
        box = page.locator(f"#history .band.{band}").bounding_box()
        edges = [400 * (x - plot["x"]) / plot["width"] for x in (box["x"], box["x"] + box["width"])]
        assert edges == pytest.approx([first, end], abs=1)

    page.click(f"#findings article >> nth={kinds.index('memory_growth')} >> a")
    assert address(page) == {"view": "memory"}
    press(page, "#memory .plot", "ArrowUp")
    line, _, value = page.inner_text("#memory .readout").partition(": ")
    assert line.startswith("rank 2, ") and value == size(told["findings"][-1]["evidence"]["bytes"])


def test_averages_sort_and_filter(visit, straggler_page):
    page = visit(straggler_page)
    page.select_option("#averages select", label="CUDA calls")
    names = page.locator("#averages tbody td:first-child")
    page.click("#averages th button:text('count')")
    assert set(names.all_inner_texts()[:2]) == {"cudaLaunchKernel", "cuKernelGetName"}
    page.keyboard.press("Enter")
    assert names.first.inner_text() == "cuProfilerStart"
    page.fill("#averages input[type=search]", "memcpy")
    assert names.all_inner_texts() == ["cudaMemcpyAsync"]


def test_long_names_can_be_read_without_hovering(visit, straggler_page):
    page = visit(straggler_page)
    cut = "cells => cells.map(cell => cell.scrollWidth > cell.clientWidth)"
    names = page.locator("#averages tbody td:first-child")
    assert names.evaluate_all(cut)[1:3] == [True, True]
    names.nth(1).tap()
    assert names.evaluate_all(cut)[1:3] == [False, True]
    press(page, "#averages input[type=checkbox]", "Space")
    assert not any(names.evaluate_all(cut))


def test_two_runs(visit, tmp_path, capsys):
    before = write_job(tmp_path / "before", data_parallel(2))
    after = write_job(tmp_path / "after", data_parallel(2, data=lambda rank, step: 1 + 30 * rank))
    told = printed_json(capsys, "diff", before, after, "--html", tmp_path / "diff.html")
    page = visit(tmp_path / "diff.html")
    assert page.inner_text("h1") == told["verdict"]
    sides = page.locator(".side").all_inner_texts()
    assert all(
        told[n]["verdict"].replace("`", "") in side
        for n, side in zip(("before", "after"), sides, strict=True)
    )
    times = [row[1:3] for row in table(page, "#step .tables > :first-child")]
    changes = [told["step"], told["mean_step"], *told["breakdown"]]
    assert times == [[duration(row["before_ns"]), duration(row["after_ns"])] for row in changes]
    page.select_option("#averages select", "ranges")
    row = told["averages"]["ranges"][0]
    assert table(page, "#averages")[0][::3] == [row["name"], f"+{duration(row['change_ns'])}"]
    assert page.locator("#averages tr.longer").count() == 1


def test_a_healthy_job_has_no_rank_marked(visit, tmp_path):
    report = report_on(tmp_path / "job", *data_parallel(12))
    page = visit(report)
    assert page.inner_text("h1").startswith("No bottleneck")
    assert page.locator(".blame, .label, #findings article").count() == 0
    assert visit(torchx_prof.diff(report, report)).locator(".longer, .shorter").count() == 0
