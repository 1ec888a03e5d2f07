"""A large job is read from its nodes' merged summaries, and its report is the same for it."""

import io
import json
import re
import shutil
from collections import defaultdict
from dataclasses import replace
from statistics import median_high, median_low
from unittest import mock

import pytest
from msgspec import structs

from tests.analysis import simulated_log
from tests.analysis.simulated_job import Shape, random_job, simulate, trace_of
from tests.report.inputs import RECORDINGS, Kineto, data_parallel
from tests.report.large import (
    assert_merging_changes_nothing,
    load_as_large,
    merge_nodes,
    node_files_in,
    outputs,
)
from tests.report.runs import Run
from torchx_prof import BadInput
from torchx_prof.analysis.job import averages
from torchx_prof.analysis.rank.summarise import summarise
from torchx_prof.report.api import load_report
from torchx_prof.report.load import node_files
from torchx_prof.report.render import html
from torchx_prof.report.render.page import ranks as page_ranks
from torchx_prof.rundir.status import WindowStatus
from torchx_prof.summary import file as summary_file
from torchx_prof.summary.model import Flops, ShapeCost

RANKS_PER_NODE = 4


def simulated_run(path, *shapes, change=lambda rank, window: None):
    """A window for each shape."""
    run, windows = Run(path, shapes[0].size), defaultdict(list)
    for index, shape in enumerate(shapes):
        bounds, events = simulate(shape)
        for rank in range(shape.size):
            (summary,) = summarise([trace_of(shape, rank, bounds[rank], events[rank])])
            change(rank, summary)
            windows[rank].append(window := WindowStatus(index, "complete", events=1))
            content = summary_file.encode(rank, "node", [summary])
            run.add_file(window, rank, "summary", "summary.json.gz", content)
    for rank, saved in windows.items():
        run.rank(rank, *saved, host=f"node{rank // RANKS_PER_NODE}")
    merge_nodes(path)
    return path


def on_one_node(run, *windows_of_ranks):
    for rank, windows in enumerate(windows_of_ranks):
        run.rank(rank, *windows, host="node")
    merge_nodes(run.path)
    return run.path


def late_loader(path):
    run = Run(path, 4)
    traces = data_parallel(4, data=lambda rank, step: 31 if rank == 2 else 1)
    return on_one_node(run, *([run.window(rank, trace)] for rank, trace in enumerate(traces)))


@pytest.mark.parametrize("seed", range(8))
def test_simulated_jobs(tmp_path, seed):
    assert_merging_changes_nothing(simulated_run(tmp_path, random_job(seed)[0]))


@pytest.mark.parametrize("window", [None, 1])
def test_windows_that_differ(tmp_path, window):
    shape = Shape(data=6, jitter=0.03)
    simulated_run(tmp_path, shape, replace(shape, steps=8, slow={4: 1.6}, seed=1))
    assert load_as_large(tmp_path, window=window).stragglers[0].rank == 4
    assert_merging_changes_nothing(tmp_path, window=window)


def test_a_real_recording_with_gpu_metrics(tmp_path):
    run = Run(tmp_path, 2)
    run.with_nvml(RECORDINGS / "torch-straggler/rank0.json.gz", sm_active_pct=[80, 90], power_w=[1, None])
    run.rank(1, run.window(1, RECORDINGS / "torch-straggler/rank1.json.gz"), host="node0")
    merge_nodes(tmp_path)
    for name, load in (("whole", load_report), ("merged", load_as_large)):
        load(tmp_path).write_html(tmp_path / name)
    assert (tmp_path / "whole").read_text() == (tmp_path / "merged").read_text()
    assert_merging_changes_nothing(tmp_path)


def test_a_first_step_that_the_program_lengthens_is_kept(tmp_path):
    run = Run(tmp_path, 2)
    traces = data_parallel(2, data=lambda rank, step: 300 if (rank, step) == (1, 0) else 1)
    on_one_node(run, *([run.window(rank, trace)] for rank, trace in enumerate(traces)))
    assert load_as_large(tmp_path).steps_left_out == []
    assert_merging_changes_nothing(tmp_path)


def test_launchers_empty_ranks_and_traces_without_marks_or_summaries(tmp_path):
    run, traces = Run(tmp_path, 4), data_parallel(3)
    unmarked = Kineto().kernel("sgemm", 0, 70).kernel("only here", 80, 5)
    launcher, unreduced = run.window(0, *traces[:2]), run.window(1, traces[2], summary=False)
    empty = run.window(3, Kineto(), status="empty", reason="nothing")
    on_one_node(run, [launcher], [unreduced], [run.window(2, unmarked)], [empty])
    assert_merging_changes_nothing(tmp_path)


def test_a_job_without_step_marks(tmp_path):
    run = Run(tmp_path, 3)
    traces = [Kineto().kernel("ampere_sgemm_128x64_nn", 0, 70 + rank) for rank in range(3)]
    on_one_node(run, *([run.window(r, t), run.window(r, t, index=1)] for r, t in enumerate(traces)))
    assert load_as_large(tmp_path).findings[0].kind == "idle_tensor_cores"
    assert_merging_changes_nothing(tmp_path)


def test_a_folder_of_the_first_release(tmp_path):
    path = shutil.copytree(RECORDINGS.parent / "runs/format-1", tmp_path / "run")
    assert outputs(load_as_large(path)) == outputs(load_report(path))


def with_flops(rank, window):
    window.shapes = [ShapeCost("aten::mm", f"{rank % 3}x8", "bf16", 2, 2**61, 64, 1000 + rank, True)]
    window.flops = Flops([2**58] * len(window.steps), 1000, 0, True)
    window.averages["ranges"][0].flops = 2**60


def test_flops_add_up_beyond_64_bits(tmp_path):
    report = load_as_large(simulated_run(tmp_path, Shape(data=12), change=with_flops))
    assert report.averages["ranges"][0].flops == 12 * 2**60
    assert report.compute.operators[0].flops == 12 * 2**61
    assert_merging_changes_nothing(tmp_path, jobs=2)


def test_a_rank_that_has_not_yet_said_what_its_node_has_merged(tmp_path):
    simulated_run(tmp_path, Shape(data=8, jitter=0.05), change=with_flops)
    Run(tmp_path, 8).rank(4, state="saving", status="pending", exit_code=None)
    assert load_as_large(tmp_path).compute.operators[0].count == 7 * 2
    assert_merging_changes_nothing(tmp_path)


def test_the_jobs_averages_are_those_of_its_ranks_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(averages, "_SORTED_AT_ONCE", 20)

    def second_device(rank, window):
        if rank % 2:
            window.devices.append(structs.replace(window.devices[0], device=1))

    shape = Shape(data=6, jitter=0.05)
    report = load_as_large(simulated_run(tmp_path, shape, replace(shape, steps=3), change=second_device))
    assert len(report.ranks) == 9 and len(report.averages["kernels"]) == 2
    for row in report.averages["kernels"]:
        own = [(r, e.rank) for e in report.ranks for r in e.averages["kernels"] if r.name == row.name]
        per_step = [r.per_step_ns for r, _ in own]
        assert (row.ranks, row.count, row.total_ns, row.min_ns, row.per_step_ns) == (
            6,
            sum(r.count for r, _ in own),
            sum(r.total_ns for r, _ in own),
            min(r.min_ns for r, _ in own),
            (median_low(per_step) + median_high(per_step)) // 2,
        )
        assert (row.min_rank_ns, row.max_rank_ns) == (min(per_step), max(per_step))
        assert row.max_rank == own[per_step.index(max(per_step))][1]
    assert_merging_changes_nothing(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b"node 1", b"node 2", 1),
    ],
)
def test_a_damaged_node_file_is_passed_over(tmp_path, damage):
    (file,) = node_files_in(late_loader(tmp_path))
    file.write_bytes(damage(file.read_bytes()))
    assert outputs(load_as_large(tmp_path)) == outputs(load_report(tmp_path))


def test_a_summary_that_is_lost_after_the_merge_is_replaced_by_its_trace(tmp_path):
    expected = outputs(load_report(late_loader(tmp_path)))
    (summary,), (trace,) = tmp_path.glob("*/*/data/rank2.*"), tmp_path.glob("*/*/traces/rank2.*")
    summary.write_bytes(summary.read_bytes()[:99])
    assert outputs(load_as_large(tmp_path)) == expected
    trace.unlink()
    with pytest.raises(BadInput, match=f"{summary.name} was merged, and can no longer be read"):
        load_as_large(tmp_path)
    summary.unlink()
    assert outputs(load_as_large(tmp_path)) == outputs(load_report(tmp_path))


def test_the_text_and_the_brief_json_open_the_summaries_of_only_a_few_ranks(tmp_path):
    simulated_run(tmp_path, Shape(data=96, steps=3, jitter=0.01, slow={50: 1.5}))
    with mock.patch.object(node_files, "read_summary", wraps=node_files.read_summary) as read:
        report = load_report(tmp_path)
        assert str(report).startswith("Rank 50 on node12 holds up")
        assert len(report.to_json(brief=True)["ranks"]) == 96
    assert 0 < read.call_count <= 64


def test_streamed_and_brief_json_are_the_whole_one(tmp_path):
    report, stream = load_as_large(late_loader(tmp_path)), io.BytesIO()
    report.write_json(stream)
    document = json.loads(stream.getvalue())
    assert document == report.to_json()
    for entry in document["ranks"]:
        assert entry.pop("steps") and entry.pop("averages")
    assert document == report.to_json(brief=True) == json.loads(report.json_bytes(brief=True))


def test_a_page_that_is_too_large_keeps_the_ranks_that_matter(tmp_path, monkeypatch):
    simulated_run(tmp_path, Shape(data=48, steps=4, jitter=0.01, slow={37: 1.5}))
    Run(tmp_path, 48).rank(21, status="missing", reason="its node died")
    page, report = tmp_path / "page.html", load_as_large(tmp_path)
    report.write_html(page)
    monkeypatch.setattr(page_ranks, "MAX_RANKS", 64)
    monkeypatch.setattr(html, "MAX_BYTES", page.stat().st_size - 5_000)
    report.write_html(page)
    assert page.stat().st_size <= html.MAX_BYTES
    data = json.loads(re.search(r'application/json">(.*?)</script>', page.read_text())[1])
    shown = {entry["rank"] for entry in data["ranks"]["rows"]}
    assert {21, 37} < shown and f"This view shows {len(shown)} of 48 ranks" in page.read_text()
    assert 37 in data["timeline"]["ranks"] and set(data["timeline"]["ranks"]) < shown


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_step_log_that_is_analysed_as_it_is_read(tmp_path, jobs):
    slow = simulated_log.Part(0.08, "train.py:9 in log")
    parts = simulated_log.with_fault(
        simulated_log.healthy(0, 0.1, 0.01, 50), slow, lambda r, s: r == 1 < s - 150
    )
    job = simulated_log.SimulatedJob(parts, memory=lambda rank, step: (2**30 + (rank == 2) * step * 2**20, 0))
    logs = [b"".join(batch.to_line() for batch in batches) for batches in job.run(300).batches]
    watch = late_loader(tmp_path) / "attempt-0/watch"
    watch.mkdir()

    def reported(load, change):
        for rank, log in enumerate(logs):
            (watch / f"rank{rank}.node.steps.jsonl").write_bytes(change(log))
        return load(tmp_path, jobs=jobs)

    report = reported(load_as_large, lambda log: log)
    found = {(finding.kind, *finding.ranks) for finding in report.findings}
    assert found >= {("slowdown", 1), ("memory_growth", 2)}
    # Rows that are spelled otherwise than by the agent take the slower decoder.
    assert outputs(report) == outputs(reported(load_report, lambda log: log.replace(b"],[", b"], [")))
    for rows in (b"[[1.5]]", b"[[[1]]]", b'"[[1]]"', b"[[1],2]"):
        line = b'{"rank":0,"process":"x","serial":1,"rows":%b}\n' % rows
        assert "4 damaged lines" in str(reported(load_as_large, line.__add__).notes)
