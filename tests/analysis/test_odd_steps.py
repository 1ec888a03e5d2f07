"""Steps that are unlike the others: spikes, the profiler's own distortion, and windows that differ."""

import json
import random

import pytest

from tests.report.inputs import MS, Kineto, data_parallel, report_on, write_job
from tests.report.runs import Run
from torchx_prof.cli.main import main
from torchx_prof.report.api import load_report


def pausing(ranks, steps, pause, first=0, late=False):
    """Each step computes for 60 ms and all-reduces. `pause` is time in `save`, before that or after."""
    traces, began = [Kineto(rank) for rank in range(ranks)], [100_000 * first] * ranks
    for step in range(first, first + steps):
        pauses = [pause(rank, step) for rank in range(ranks)]
        starts = [now + (0 if late else ms) for now, ms in zip(began, pauses, strict=True)]
        met = max(starts) + 62
        for rank, (trace, start, ms) in enumerate(zip(traces, starts, pauses, strict=True)):
            trace.kernel("matmul", start, 60).all_reduce(
                start + 60, met - start - 60, group=list(range(ranks))
            )
            if ms:
                trace.range("save", met if late else began[rank], ms)
            end = met + (ms if late else 0)
            trace.step(step, began[rank], end - began[rank])
            began[rank] = end
    return traces


def spikes(report):
    return [(f.kind, f.evidence.get("steps"), f.ranks, f.where.range) for f in report.findings]


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("steps", [[4], [0], [11], [0, 10], [4, 5], [1, 3, 5, 7, 9], [1, 3, 5, 7, 9, 11]])
def test_a_pause_is_named_with_its_steps_rank_and_range(tmp_path, steps, ranks, late):
    report = report_on(tmp_path, *pausing(ranks, 12, lambda r, s: 300 * (r == 1 and s in steps), late=late))
    assert spikes(report) == [("spikes", steps, [1], "save")]
    assert (report.steps_left_out, report.stragglers, "usual 62.0 ms" in report.verdict) == ([], [], True)
    assert report.mean_step_ns == pytest.approx((62 + 300 * len(steps) / 12) * MS)
    assert report.findings[0].saves_ns_per_step == pytest.approx(300 * MS * len(steps) / 12, rel=0.01)


def test_a_pause_in_a_window_of_three_steps_is_a_spike(tmp_path):
    report = report_on(tmp_path, *pausing(4, 3, lambda rank, step: 500 * ((rank, step) == (2, 1)), late=True))
    assert spikes(report) == [("spikes", [1], [2], "save")]


@pytest.mark.parametrize("slow", [0, 25])
def test_steps_that_alone_communicate_are_not_put_on_the_network(tmp_path, slow):
    """Gradients are accumulated over four marked steps."""
    traces = [Kineto(rank) for rank in range(3)]
    for rank, trace in enumerate(traces):
        work = 50 + slow * (rank == 1)
        for step in range(12):
            period = 4 * (50 + slow) + 40
            start = step // 4 * period + step % 4 * work
            end = (step // 4 + 1) * period if step % 4 == 3 else start + work
            trace.step(step, start, end - start).kernel("matmul", start, work)
            if step % 4 == 3:
                trace.all_reduce(start + work, end - start - work, group=[0, 1, 2])
    report = report_on(tmp_path, *traces)
    assert [straggler.rank for straggler in report.stragglers] == [1] * bool(slow)
    (advice,) = (finding.advice for finding in report.findings if finding.kind == "spikes")
    assert "gradient accumulation" in advice


def test_a_pause_on_all_ranks_blames_none_in_particular(tmp_path):
    report = report_on(tmp_path, *pausing(3, 10, lambda rank, step: 300 * (step == 5)))
    assert spikes(report) == [("spikes", [5], [0, 1, 2], "save")]
    assert "on all ranks" in report.verdict
    assert (report.step_ns, report.mean_step_ns) == (62 * MS, 92 * MS)


def test_a_pause_on_a_rank_without_a_trace_is_not_put_on_another(tmp_path):
    report = report_on(tmp_path, *pausing(3, 10, lambda rank, step: 300 * ((rank, step) == (2, 5)))[:2])
    assert spikes(report) == [("spikes", [5], [], None)]
    assert "blocked in communication" in report.verdict


def test_waiting_for_a_profiler_that_starts_late_is_left_out(tmp_path):
    traces = pausing(2, 6, lambda rank, step: 600 * ((rank, step) == (1, 0)))
    # That rank's window, and its first step, begin only once the delay is over.
    traces[1].events = [event for event in traces[1].events if event["name"] != "save"]
    mark = next(event for event in traces[1].events if event["name"] == "ProfilerStep#0")
    mark.update(ts=mark["ts"] + 600_000, dur=mark["dur"] - 600_000)
    report = report_on(tmp_path, *traces)
    assert (report.findings, report.steps_left_out, report.mean_step_ns) == ([], [0], 62 * MS)


def test_the_profilers_set_up_in_a_first_launch_is_left_out(tmp_path):
    trace = Kineto(0).step(0, 0, 500).range("forward", 0, 401).call("cudaLaunchKernel", 0, 400)
    for step in range(4):
        trace.kernel("k", 400 + 100 * step, 100).step(step + 1, 500 + 100 * step, 100 * (step < 3) or 0.1)
    report = report_on(tmp_path, trace)
    assert (report.findings, report.steps_left_out) == ([], [0, 4])


@pytest.mark.parametrize("seed", range(5))
def test_steps_that_only_vary_do_not_spike(tmp_path, seed):
    lengths = [random.Random(100 * seed + step).uniform(50, 80) for step in range(20)]
    report = report_on(tmp_path, *data_parallel(2, 20, compute=lambda rank, step: lengths[step]))
    assert (report.findings, report.steps_left_out) == ([], [])


def two_windows(folder, pause):
    run, windows = Run(folder, 3), [pausing(3, 5, pause, first) for first in (10, 50)]
    for rank in range(3):
        run.rank(rank, *(run.window(rank, traces[rank], index=n) for n, traces in enumerate(windows)))
    return run.path


def test_windows_that_differ_are_reported_apart(tmp_path):
    run = two_windows(tmp_path, lambda rank, step: 40 * (rank == 2 and step >= 50))
    report = load_report(run)
    assert sorted(spikes(report)) == [("slowdown", None, [2], "save"), ("straggler", None, [2], "save")]
    assert [f.saves_ns_per_step for f in report.findings] == [40 * MS] * 2
    windows = report.to_json()["windows"]
    assert [(w["index"], w["steps"][0], w["origin"], w["step_ns"]) for w in windows] == [
        (0, 10, "planned", 62 * MS),
        (1, 50, "planned", 102 * MS),
    ]
    assert [w["verdict"] for w in windows] == [load_report(run, window=n).verdict for n in (0, 1)]
    assert (windows[0]["verdict"][:13], windows[1]["verdict"][:6]) == ("No bottleneck", "Rank 2")
    assert "Window 0, steps 10-14: 62.0 ms. No bottleneck" in str(report)


def test_windows_that_agree_are_one_report(tmp_path):
    report = load_report(two_windows(tmp_path, lambda rank, step: 40 * (rank == 2)))
    assert spikes(report) == [("straggler", None, [2], "save")]
    assert (report.stragglers[0].steps_compared, "Window 0" in str(report)) == (10, False)


@pytest.mark.parametrize(("paused", "late"), [(0, False), (4, False), (9, False), (9, True)])
def test_diff_fails_a_job_that_pauses_made_slower(tmp_path, capsys, paused, late):
    before = write_job(tmp_path / "a", pausing(3, 10, lambda rank, step: 0))
    after = write_job(tmp_path / "b", pausing(3, 10, lambda r, s: 868 * ((r, s) == (1, paused)), late=late))
    assert main(["diff", str(before), str(after), "--fail-above", "5", "--json"]) == 1
    out, errors = capsys.readouterr()
    diff = json.loads(out)
    assert (diff["failed"], diff["step"]["change_pct"], diff["mean_step"]["change_pct"]) == (True, 0, 140)
    assert "The mean step is 140.0% longer" in diff["verdict"]
    assert "the mean step is 140% longer" in errors
    assert main(["diff", str(after), str(before), "--fail-above", "5"]) == 0
