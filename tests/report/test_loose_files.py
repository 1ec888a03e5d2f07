import gzip
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.report.inputs import MS, RECORDINGS, Kineto, data_parallel, report_on, write_job
from torchx_prof.errors import BadInput
from torchx_prof.nsys.program import export_sqlite
from torchx_prof.report.api import load_report

NSYS_REPORT = RECORDINGS / "nsys-cuda-graph-whole/rank0.nsys-rep"
GOOD = data_parallel(2)[1].text().encode()


def one_kernel(rank=None, start=0):
    return Kineto(rank).step(start, start, 10).kernel("k", start, 10)


def test_ranks_come_from_metadata_then_names_then_order(tmp_path):
    one_kernel(rank=7).write(tmp_path / "rank3.json")
    for name in (
        "job_rank-12.pt.trace.json.gz",
        "rank5/trace.json",
        "b10.json",
        "b9.json",
        "local_rank4.json",
    ):
        one_kernel().write(tmp_path / name)
    found = {os.path.basename(rank.files[0]): rank.rank for rank in load_report(tmp_path).ranks}
    assert found == {
        "b9.json": 0,
        "b10.json": 1,
        "local_rank4.json": 2,
        "trace.json": 5,
        "rank3.json": 7,
        "job_rank-12.pt.trace.json.gz": 12,
    }


def test_the_gap_between_two_windows_is_not_idle(tmp_path):
    (rank,) = report_on(tmp_path, one_kernel(0, 5000), one_kernel(0)).ranks
    assert (rank.span_ns, rank.idle_ns, [step.step for step in rank.steps]) == (20 * MS, 0, [0, 5000])
    assert [(row.count, row.per_step_ns) for row in rank.averages["kernels"]] == [(2, 10 * MS)]


def test_windows_of_one_process_stay_together_without_a_rank(tmp_path):
    traces = [
        Kineto(pid=pid, host_name="h").kernel("k", start, 1).range("r", start, 1)
        for start in (0, 9)
        for pid in (5, 6)
    ]
    assert [(rank.rank, rank.kernel_count) for rank in report_on(tmp_path, *traces).ranks] == [(0, 2), (1, 2)]


def test_files_that_claim_one_rank_at_one_time_stay_apart(tmp_path):
    report = report_on(tmp_path, one_kernel(0), one_kernel(0))
    assert [rank.rank for rank in report.ranks] == [0, 1]
    assert "also claims rank 0" in report.notes[0]


def test_each_device_has_an_entry_and_the_host_counts_once(tmp_path):
    report = report_on(tmp_path, one_kernel(0).kernel("k", 0, 4, device=1).add("cpu_op", "aten::mm", 1, 1))
    assert [(r.rank, r.device, r.compute_ns) for r in report.ranks] == [(0, 0, 10 * MS), (0, 1, 4 * MS)]
    assert (report.averages["operators"][0].count, report.averages["kernels"][0].count) == (1, 2)


def test_a_report_beside_its_export_counts_once_and_nothing_is_written(tmp_path, nsys):
    report = shutil.copy(NSYS_REPORT, tmp_path / "rank0.nsys-rep")
    assert load_report(tmp_path, nsys=nsys).complete
    assert os.listdir(tmp_path) == ["rank0.nsys-rep"]
    export_sqlite(nsys, report, tmp_path / "rank0.sqlite")
    assert [len(rank.steps) for rank in load_report(tmp_path).ranks] == [5]
    assert sorted(os.listdir(tmp_path)) == ["rank0.nsys-rep", "rank0.sqlite"]


@pytest.mark.parametrize(
    ("name", "content", "status", "reason"),
    [
        ("rank1.json", b"", "empty", "no bytes"),
        ("rank1.json", b'{"traceEvents": []}', "empty", "no events"),
        ("rank1.json", GOOD[: len(GOOD) // 2], "partial", "ends inside"),
        ("rank1.json", GOOD[:100], "unreadable", "ends inside"),
        ("rank1.json.gz", gzip.compress(GOOD)[:-100], "partial", "gzip data ends early"),
        ("rank1.json.gz", gzip.compress(GOOD)[:12], "unreadable", "gzip data ends early"),
        ("rank1.json", b"\x89PNG\r\n", "unreadable", "not an .nsys-rep file"),
        ("rank1.json", b'{"schemaVersion": 9, "traceEvents": []}', "unreadable", "upgrade"),
        ("rank1.sqlite", b"SQLite format 3\0" + b"x" * 999, "unreadable", "damaged"),
        ("rank1.nsys-rep", NSYS_REPORT.read_bytes()[:9000], "unreadable", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_costs_only_its_own_rank(tmp_path, nsys, name, content, status, reason):
    (write_job(tmp_path, data_parallel(1)) / name).write_bytes(content)
    report = load_report(tmp_path, nsys=nsys)
    good, bad = report.ranks
    assert (good.status, good.kernel_count, bad.rank, bad.status) == ("complete", 10, 1, status)
    assert name in bad.reason
    assert reason in bad.reason
    assert list(report.job.steady) == [0]


def test_an_older_nsys_says_what_it_cannot_read(old_nsys):
    (rank,) = load_report(NSYS_REPORT, nsys=old_nsys).ranks
    assert (rank.status, "newer nsys" in rank.reason) == ("unreadable", True)


def test_a_stray_file_takes_no_ranks_place(tmp_path):
    (write_job(tmp_path, data_parallel(1)) / "a.rank0.config.json").write_text('{"lr": 1}')
    assert [(r.rank, r.status) for r in load_report(tmp_path).ranks] == [
        (0, "complete"),
        (None, "unreadable"),
    ]


def test_damaged_events_are_counted(tmp_path):
    damaged = GOOD.replace(b"matmul", b"mat\xffmul", 2).replace(b'"dur": 500.0', b'"dur": oops', 1)
    (tmp_path / "t.json").write_bytes(damaged)
    report = load_report(tmp_path)
    (rank,) = report.ranks
    assert (rank.status, rank.kernel_count, rank.dropped_events, rank.repaired_events) == (
        "complete",
        10,
        1,
        2,
    )
    assert "1 dropped, 2 repaired" in str(report)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, len(GOOD) - 1), st.sampled_from(b'"{}[],:\\-9e\xff')), max_size=6))
def test_no_damage_to_a_trace_raises(tmp_path, changes):
    damaged = bytearray(GOOD)
    for position, byte in changes:
        damaged[position] = byte
    (write_job(tmp_path, data_parallel(1)) / "damaged.json").write_bytes(damaged)
    report = load_report(tmp_path)
    assert 10 in [rank["kernel_count"] for rank in report.to_json()["ranks"]]
    assert "matmul" in str(report)


def test_several_readers_give_the_same_report():
    seen = []
    folder = RECORDINGS / "torch-straggler"
    parallel = load_report(folder, jobs=2, progress=lambda done, total: seen.append((done, total)))
    assert parallel.to_json() == load_report(folder).to_json()
    assert seen == [(0, 2), (1, 2), (2, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attempt": 1}, "--attempt 1 needs a run folder"),
        ({"nsys": "/no/nsys"}, "--nsys '/no/nsys' is not a program"),
        ({"comm_kernels": "("}, "not a regular expression"),
        ({"jobs": 0}, "--jobs is 0"),
        ({}, "holds no .nsys-rep"),
    ],
)
def test_bad_arguments_name_their_value(tmp_path, options, message):
    with pytest.raises(BadInput, match=message):
        load_report(tmp_path, **options)
