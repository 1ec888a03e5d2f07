import random
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.report.inputs import MS, Kineto, data_parallel, report_on
from torchx_prof.analysis.blame.stragglers import median_of_others


def named(report):
    return {straggler.rank: round(straggler.delay_ns_per_step / MS) for straggler in report.stragglers}


@given(st.lists(st.integers(0, 9).map(lambda n: 2 * n), min_size=2, max_size=9))
def test_median_of_others(values):
    naive = [statistics.median(values[:n] + values[n + 1 :]) for n in range(len(values))]
    assert median_of_others(np.array(values)).tolist() == naive


def test_the_late_rank_is_named_whatever_the_clocks_say(tmp_path):
    job = data_parallel(
        4, data=lambda rank, step: 31 if rank == 2 else 1, clock=lambda rank: 90_000 * (3 - rank)
    )
    report = report_on(tmp_path, *job)
    assert named(report) == {2: 30}
    assert (report.stragglers[0].range, report.stragglers[0].cause) == ("data", "input")
    assert [finding.kind for finding in report.findings] == ["straggler"]
    origins = [report.clocks.origin_ns(rank.windows[0]) for rank in report.job.ranks]
    assert origins == [90_000 * MS * rank for rank in range(4)]


def test_a_slow_host_of_two_is_named_for_its_gpus(tmp_path):
    report = report_on(tmp_path, *data_parallel(8, compute=lambda rank, step: 80 if rank >= 4 else 60))
    assert named(report) == dict.fromkeys(range(4, 8), 20)
    assert (
        report.verdict
        == "Ranks 4-7 hold up the others by up to 20.0 ms a step (24%), with 20.0 ms more in kernels."
    )


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("ranks", [2, 8])
def test_nobody_is_named_in_an_even_job(tmp_path, ranks, seed):
    noise = random.Random(seed)
    assert (
        named(report_on(tmp_path, *data_parallel(ranks, compute=lambda rank, step: noise.gauss(60, 1)))) == {}
    )


def test_one_hiccup_names_nobody(tmp_path):
    assert (
        named(
            report_on(
                tmp_path, *data_parallel(2, data=lambda rank, step: 500 if (rank, step) == (1, 2) else 1)
            )
        )
        == {}
    )


def test_a_rank_that_changes_is_an_imbalance(tmp_path):
    report = report_on(
        tmp_path, *data_parallel(4, 8, compute=lambda rank, step: 100 if rank == step % 4 else 60)
    )
    assert named(report) == {}
    assert [(finding.kind, finding.lost_ns_per_step) for finding in report.findings] == [
        ("imbalance", 30 * MS)
    ]


@pytest.mark.parametrize("steps", [1, 2])
def test_a_window_opened_late_blames_nobody(tmp_path, steps):
    report = report_on(
        tmp_path, *data_parallel(2, steps, data=lambda rank, step: 670 if (rank, step) == (0, 0) else 1)
    )
    assert named(report) == {}
    assert any("Record a longer window" in note for note in report.notes)


def test_a_rank_that_only_passes_a_delay_on_is_not_named(tmp_path):
    traces = [Kineto(rank) for rank in range(4)]
    for step, rank in np.ndindex(4, 4):
        now, arrival, release = 100 * step, 50 if rank == 1 else 10, 52 if rank < 2 else 12
        trace = traces[rank].step(step, now, 100).kernel("matmul", now, arrival)
        trace.all_reduce(now + arrival, release - arrival, group=[0, 1] if rank < 2 else [2, 3])
        trace.all_reduce(now + release, 60 - release, group=[rank % 2, rank % 2 + 2])
    assert named(report_on(tmp_path, *traces)) == {1: 40}


def test_groups_with_different_messages_are_not_compared(tmp_path):
    traces = [Kineto(rank) for rank in range(4)]
    for step, rank in np.ndindex(4, 4):
        group, length = ([0, 1], 50) if rank < 2 else ([2, 3], 5)
        traces[rank].step(step, 100 * step, 100).all_reduce(100 * step, length, group=group)
    assert named(report_on(tmp_path, *traces)) == {}


def test_gloo_waits_on_two_threads_count_once(tmp_path):
    traces = [Kineto(rank) for rank in range(2)]
    for step, rank in np.ndindex(4, 2):
        now, late = 100 * step, 40 * rank
        trace = (
            traces[rank]
            .step(step, now, 100)
            .range("loop", now, 20 + late)
            .range("augment", now + 5, 1 + late)
        )
        for thread in (50, 51):
            trace.range("gloo:all_reduce", now + 30 + late, 45 - late, tid=thread)
    report = report_on(tmp_path, *traces)
    assert (named(report), report.stragglers[0].range) == ({1: 40}, "augment")


def test_without_collectives_only_input_time_names_a_rank(tmp_path):
    traces = [Kineto(rank) for rank in range(2)]
    for step, rank in np.ndindex(4, 2):
        now, loading = 100 * step, 1 + 40 * rank
        traces[rank].step(step, now, 100).range("data", now, loading).range(
            "backward", now + loading, 99 - loading
        )
    report = report_on(tmp_path, *traces)
    assert (named(report), report.stragglers[0].basis) == ({1: 40}, "input")


def test_mending_the_latest_rank_saves_only_its_lead_over_the_next(tmp_path):
    job = data_parallel(
        4,
        data=lambda rank, step: 301 if rank == 1 else 1,
        compute=lambda rank, step: 260 if rank == 3 else 60,
    )
    report = report_on(tmp_path, *job)
    assert named(report) == {1: 300, 3: 200}
    assert [(f.ranks, round(f.saves_ns_per_step / MS), f.assumes) for f in report.findings] == [
        ([1], 100, "it works like its peers"),
        ([3], 0, "it works like its peers"),
    ]
    assert "Fixing this alone saves 100 ms a step." in str(report)


def test_a_rank_whose_extra_work_holds_up_nobody_is_not_named(tmp_path):
    """Rank 3 works on while ranks 0 and 1 are in a slow transfer, and still reaches the last call first."""
    traces = [Kineto(rank) for rank in range(4)]
    for step, rank in np.ndindex(4, 4):
        now, transfer, more = 100 * step, 50 if rank < 2 else 5, 30 if rank == 3 else 1
        trace = traces[rank].step(step, now, 100).kernel("matmul", now, 45)
        trace.all_reduce(now + 45, transfer, group=[0, 1] if rank < 2 else [2, 3])
        trace.kernel("matmul", now + 45 + transfer, more)
        trace.all_reduce(now + 45 + transfer + more, 55 - transfer - more, group=[0, 1, 2, 3])
    report = report_on(tmp_path, *traces)
    assert [(finding.kind, finding.ranks) for finding in report.findings] == [
        ("exposed_communication", [0, 1])
    ]


def test_a_ring_of_sends_and_receives_is_no_pipeline(tmp_path):
    traces = [Kineto(rank) for rank in range(3)]
    for step, rank in np.ndindex(4, 3):
        now, work = 100 * step, 98 if rank == 2 else 60
        traces[rank].step(step, now, 100).kernel("matmul", now, work)
        for name, key, peer in (("send", "Dst Rank", rank + 1), ("recv", "Src Rank", rank - 1)):
            stated = {"Collective name": name, "Process Group Name": "0", key: peer % 3}
            traces[rank].kernel("ncclDevKernel_SendRecv", now + work, 100 - work, **stated)
    report = report_on(tmp_path, *traces)
    assert [(finding.kind, finding.ranks) for finding in report.findings] == [("straggler", [2])]


def test_a_delay_that_travels_round_an_unnamed_ring_is_put_on_its_source(tmp_path):
    traces = [Kineto(rank) for rank in range(4)]
    for step in range(4):
        ready = [400 * step + 200 * (rank == 1) for rank in range(4)]
        for rank, trace in enumerate(traces):
            trace.step(step, 400 * step, 400).range("data", 400 * step, ready[rank] - 400 * step + 0.001)
        for _ in range(3):
            left = [max(ready[rank - 1], ready[rank]) + 1 for rank in range(4)]
            for trace, start, end in zip(traces, ready, left, strict=True):
                trace.kernel("ncclDevKernel_SendRecv", start, end - start).kernel("flash", end, 65)
            ready = [end + 65 for end in left]
        for trace, start in zip(traces, ready, strict=True):
            trace.all_reduce(start, 400 * step + 400 - start)
    report = report_on(tmp_path, *traces)
    assert [(f.kind, f.ranks, round(f.saves_ns_per_step / MS)) for f in report.findings] == [
        ("straggler", [1], 200)
    ]


def test_a_late_majority_is_an_imbalance(tmp_path):
    report = report_on(tmp_path, *data_parallel(8, compute=lambda rank, step: 80 if rank < 6 else 60))
    assert (named(report), report.verdict.partition(". ")[0]) == (
        {},
        "Imbalance: most ranks work about 20.0 ms a step longer than ranks 6-7.",
    )


def test_torchs_name_for_loading_gives_way_to_the_phase_where_the_line_is_known(tmp_path):
    job = data_parallel(2, data=lambda rank, step: 1 + 40 * rank)
    for trace in job:
        for event in [event for event in trace.events if event["name"] == "data"]:
            event["name"] = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
            for mark in ("torchx_prof:phase data", "torchx_prof:at train.py:46 in download"):
                trace.events.append({**event, "name": mark})
    assert report_on(tmp_path, *job).verdict.endswith(" more in `data` at train.py:46 in download.")
