"""Files that are not one plain trace per rank are read rightly, or refused by name."""

import gzip
import json

import pytest

from tests.needs import ROOT
from tests.report.inputs import MS, Kineto, data_parallel, rows, write_job
from torchx_prof.cli.main import main
from torchx_prof.report.api import load_report
from torchx_prof.traces import chunks
from torchx_prof.traces.model import Unreadable

CASES = ROOT / "tests/data/cases"


def load_events(tmp_path, events, **header):
    (tmp_path / "t.json").write_text(json.dumps({**header, "traceEvents": events}))
    return load_report(tmp_path / "t.json")


def refusal(report):
    (rank,) = report.ranks
    assert rank.status == "unreadable"
    return rank.reason


def process(pid, work, gpu_pid=0, first_tie=1, delay=1):
    """Three steps with one kernel each, on device 0."""
    trace = Kineto(pid=pid)
    for step in range(3):
        trace.step(step, 10 * step, 10).call(
            "cudaLaunchKernel", 10 * step + delay, 0.01, correlation=first_tie + step
        )
        trace.add(
            "kernel", "k", 10 * step + delay + 0.1, work, 7, gpu_pid, device=0, correlation=first_tie + step
        )
    return trace.events


def compute(report):
    return [(rank.rank, rank.compute_ns // MS) for rank in report.ranks]


def test_the_merged_case_has_4_ms_a_step_on_each_rank():
    report = load_report(CASES / "merged-ranks.json")
    assert compute(report) == [(0, 12), (1, 12)]
    assert "merged trace" in report.notes[0]


@pytest.mark.parametrize(
    "events",
    [
        process(100, 2) + process(101, 4, gpu_pid=1000),
        process(100, 2) + process(101, 4, first_tie=50),
        process(101, 4, gpu_pid=101) + process(100, 2, gpu_pid=100),
        sorted(process(100, 2, gpu_pid=9, delay=5) + process(101, 4, gpu_pid=8), key=lambda e: -e["ts"]),
    ],
    ids=["own GPU ids", "own correlations", "one id per rank", "out of order"],
)
def test_merged_ranks_get_their_own_kernels(tmp_path, events):
    assert compute(load_events(tmp_path, events, distributedInfo={"rank": 1, "world_size": 2})) == [
        (0, 6),
        (1, 12),
    ]


def test_merged_ranks_take_the_numbers_in_their_names(tmp_path):
    names = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"python (Rank {rank})"}}
        for pid, rank in ((100, 9), (101, 3))
    ]
    report = load_events(tmp_path, names + process(100, 2) + process(101, 4, gpu_pid=1))
    assert compute(report) == [(3, 12), (9, 6)]


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (process(100, 2) + process(101, 4), "share a GPU's id"),
        (process(100, 2) + process(100, 4, gpu_pid=1), "several processes have the id 100"),
    ],
)
def test_merged_ranks_that_cannot_be_told_apart_are_refused(tmp_path, events, cause):
    reason = refusal(load_events(tmp_path, events))
    assert "merged trace" in reason
    assert cause in reason


def test_two_profilers_marks_in_one_process_are_no_merge(tmp_path):
    report = load_events(tmp_path, process(7, 2) + Kineto().step(1, 10.5, 9).events)
    assert compute(report) == [(0, 6)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_our_own_timeline_is_refused(tmp_path, ranks):
    job = write_job(tmp_path / "job", data_parallel(ranks))
    assert main(["timeline", str(job), "-o", str(tmp_path / "t.json.gz")]) == 0
    assert "`torchx-prof timeline` wrote" in refusal(load_report(tmp_path / "t.json.gz"))


def test_an_xpus_launches_are_read():
    report = load_report(CASES / "xpu-launches.json")
    (rank,) = report.ranks
    assert (rank.compute_ns, rows(rank, "cuda_calls")["urEnqueueKernelLaunch"].count) == (6 * MS, 2)
    assert "input_stall" not in [finding.kind for finding in report.findings]
    assert "'xpu'" in report.notes[0]


def test_times_written_as_text_are_read():
    (rank,) = load_report(CASES / "ascend-text-times.json").ranks
    assert [(step.step, step.duration_ns) for step in rank.steps] == [(1, MS)]
    assert (rows(rank, "operators")["aten::add"].total_ns, rank.dropped_events) == (50_000, 0)


def test_every_number_may_be_text(tmp_path):
    plain = data_parallel(2)[1]
    quoted = json.loads(plain.text(), parse_int=str, parse_float=str)
    expected = load_report(plain.write(tmp_path / "t.json")).to_json()
    assert load_events(tmp_path, quoted.pop("traceEvents"), **quoted).to_json() == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_trace_that_an_editor_saved_is_the_same(tmp_path, encoding):
    trace = data_parallel(1)[0]
    expected = load_report(trace.write(tmp_path / "t.json")).to_json()
    (tmp_path / "t.json").write_text(trace.text(), encoding)
    assert load_report(tmp_path / "t.json").to_json() == expected


@pytest.mark.parametrize(
    ("event", "named"),
    [
        ({"cat": "mtia_ccp_events"}, "MTIA"),
        ({"cat": "hpu_op"}, "Gaudi"),
        ({"cat": "enqueue"}, "Ascend"),
        ({"ph": "M", "name": "process_name", "dur": None, "args": {"name": "Ascend Hardware"}}, "Ascend"),
        ({"cat": "privateuse1_runtime"}, "'privateuse1'"),
        ({"cat": "tpu_runtime"}, "'tpu'"),
        ({"pid": "CPU functions"}, "legacy autograd profiler"),
    ],
)
def test_formats_that_would_be_misread_are_refused_by_name(tmp_path, event, named):
    events = [*Kineto().step(0, 0, 9).events, {"ph": "X", "name": "x", "ts": 1, "dur": 1, **event}]
    assert named in refusal(load_events(tmp_path, events, schemaVersion=1))


def test_what_is_not_read_is_said(tmp_path):
    report = load_events(tmp_path, Kineto().step(0, 0, 9).add("new_kernels", "k", 1, 1).events)
    assert "'new_kernels'" in report.notes[0]
    assert "1 event with values" in refusal(load_events(tmp_path, [{"cat": "kernel", "ts": -1, "dur": 1}]))


@pytest.mark.parametrize("operator", ["Operator", "cpu_op"])
def test_old_pytorchs_annotations_are_ranges(tmp_path, operator):
    loading = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
    old = Kineto()
    for step in range(3):
        for name, start, length in ((f"ProfilerStep#{step}", 0, 10), (loading, 0, 7), ("aten::mm", 7, 1)):
            old.add(operator, name, 10 * step + start, length, tid="7")
        old.add(operator, "MmBackward", 10 * step + 8, 1, tid="7")
        old.add("Runtime", "cudaLaunchKernel", 10 * step + 7.5, 0.1, correlation=step)
        old.add("Kernel", "k", 10 * step + 8, 2, "stream 7", 0, correlation=step)
    (rank,) = load_events(tmp_path, old.events).ranks
    assert (len(rank.steps), list(rows(rank, "ranges"))) == (3, [loading])
    assert {name: row.gpu_ns for name, row in rows(rank, "operators").items()} == {
        "aten::mm": 6 * MS,
        "MmBackward": 0,
    }


def test_a_gzip_bomb_is_refused_before_its_end(tmp_path):
    # Each member unpacks to 1 MiB of blanks, and the file to 4 GiB.
    bomb = gzip.compress(b'{"traceEvents": [') + gzip.compress(b" " * 2**20) * 4096
    (tmp_path / "t.json.gz").write_bytes(bomb)
    assert "past the limit of 64 MiB and 150 times" in refusal(load_report(tmp_path))
    with pytest.raises(Unreadable, match="past the limit"):
        chunks.read_whole(tmp_path / "t.json.gz")


def test_a_real_trace_is_read_at_any_size(monkeypatch):
    monkeypatch.setattr(chunks, "GZIP_ALLOWANCE_BYTES", 0)
    path = ROOT / "tests/data/recordings/torch-straggler/rank0.json.gz"
    assert chunks.read_whole(path) == gzip.decompress(path.read_bytes())
    monkeypatch.setattr(chunks, "MAX_WHOLE_BYTES", 2**20)
    with pytest.raises(Unreadable, match="past the limit of 1 MiB"):
        chunks.read_whole(path)
