"""Real traces against answers that were worked out apart from this package."""

import functools
import gzip
import json

import pytest

from tests.report.inputs import MS, RECORDINGS, rows, shared
from torchx_prof.report.api import load_report

load = functools.cache(lambda path, nsys=None: load_report(path, nsys=nsys))


def assert_figures(path, expected, nsys):
    with_gpu = [rank for rank in load(path, nsys).to_json()["ranks"] if rank["device"] is not None]
    assert [{key: rank[key] for key in expected[0]} for rank in with_gpu] == expected, path
    for rank in with_gpu:
        kernels = rank["averages"]["kernels"]
        assert sum(row["count"] for row in kernels) == rank["kernel_count"]
        assert sum(row["total_ns"] for row in kernels) == rank["kernel_sum_ns"]


@pytest.mark.parametrize(("name", "expected"), json.loads((RECORDINGS / "expected.json").read_text()).items())
def test_our_recordings(name, expected, nsys):
    assert_figures(RECORDINGS / name, expected, nsys)


@pytest.mark.parametrize("folder", ["recordings", "public-traces"])
def test_shared_traces(folder, nsys):
    answers = json.loads(shared(f"{folder}/expected.json").read_text())
    assert len(answers) >= 8
    for name, expected in answers.items():
        assert_figures(shared(folder) / name, expected, nsys)


@pytest.mark.parametrize("rank", [0, 1])
def test_operators_equal_pytorchs_key_averages(rank):
    saved = json.loads(
        gzip.decompress((RECORDINGS / f"torch-straggler.rank{rank}.key_averages.json.gz").read_bytes())
    )
    theirs = {
        row["key"]: row
        for row in saved
        if row["device"] == "DeviceType.CPU" and row["key"] != "ProfilerStep*"
    }
    entry = load(RECORDINGS / "torch-straggler").ranks[rank]
    ours = rows(entry, "operators") | rows(entry, "ranges")
    assert {name: row.count for name, row in (ours | rows(entry, "cuda_calls")).items()} == {
        name: row["count"] for name, row in theirs.items()
    }
    for name, row in ours.items():
        assert row.total_ns / 1000 == pytest.approx(theirs[name]["cpu_total_us"], rel=0.01), name
        # PyTorch takes `nccl:` ranges for asynchronous, which the file does not say, and so not for children.
        if name not in ("record_param_comms", "nccl:all_reduce"):
            assert row.self_ns / 1000 == pytest.approx(theirs[name]["self_cpu_us"], rel=0.01), name


@pytest.mark.slow
@pytest.mark.parametrize("with_stack", [False, True])
def test_operators_equal_those_of_the_installed_pytorch(tmp_path, with_stack):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())

    def record(with_stack):
        model.zero_grad()
        with torch.profiler.profile(record_shapes=True, with_stack=with_stack) as profiler:
            for step in range(3):
                with (
                    torch.profiler.record_function(f"ProfilerStep#{step}"),
                    torch.profiler.record_function('a "b"'),
                ):
                    model(torch.ones(4, 8)).sum().backward()
        return profiler

    # With stacks, `key_averages()` reads the names of code that has been freed, and may fail to decode them.
    averages = record(with_stack=False).key_averages()
    theirs = {row.key: row.count for row in averages if row.key.startswith("aten::")}
    record(with_stack).export_chrome_trace(str(tmp_path / "trace.json"))
    (entry,) = load_report(tmp_path).ranks
    assert {name: row.count for name, row in rows(entry, "operators").items() if name in theirs} == theirs
    assert (entry.status, len(entry.steps), [row.count for row in entry.averages["ranges"]]) == (
        "complete",
        3,
        [3],
    )


@pytest.mark.parametrize(
    ("folder", "place"),
    [("nsys-straggler", ("data", None)), ("torch-straggler", (None, "DistributedDataParallel.forward"))],
)
def test_rank_1_is_the_straggler(folder, place, nsys):
    report = load(RECORDINGS / folder, nsys)
    (straggler,) = report.stragglers
    assert (straggler.rank, straggler.range, straggler.before_range) == (1, *place)
    assert straggler.delay_ns_per_step == pytest.approx(40 * MS, abs=2 * MS)
    assert report.findings[0].kind == "straggler"


def test_the_step_that_waited_for_the_profiler_is_left_out(nsys):
    report = load(RECORDINGS / "nsys-straggler", nsys)
    assert (report.steps_left_out, report.steps_used) == ([6], [7, 8, 9, 10])
    assert report.step_ns == pytest.approx(110 * MS, rel=0.02)
    for step in (step for rank in report.ranks for step in rank.steps):
        assert (
            step.compute_ns + step.exposed_comm_ns + step.exposed_memory_ns + step.idle_ns == step.duration_ns
        )


def test_empty_ranks_are_called_empty(nsys):
    report = load(RECORDINGS / "nsys-empty-ranks", nsys)
    assert [(rank.rank, rank.status) for rank in report.ranks] == [
        (0, "complete"),
        (1, "empty"),
        (2, "empty"),
    ]
    assert (report.complete, report.stragglers) == (False, [])


@pytest.mark.parametrize("folder", ["nsys-cuda-graph-node", "nsys-cuda-graph-whole"])
def test_graphs_are_not_called_idle(folder, nsys):
    report = load(RECORDINGS / folder, nsys)
    assert (report.findings, report.verdict.startswith("No bottleneck")) == ([], True)


def test_the_long_recording_is_launch_bound(nsys):
    report = load(shared("recordings/nsys-long/rank0.nsys-rep"), nsys)
    assert [finding.kind for finding in report.findings] == ["launch_bound"]


def test_a_cpu_only_trace_is_complete():
    report = load(shared("public-traces/hta/cpu_only"))
    assert [(rank.rank, rank.status, rank.device) for rank in report.ranks] == [(34, "complete", None)]
    # Its all-reduces run on several threads, and add up to 344 ms in a step of 210.
    assert [(f.kind, f.lost_ns_per_step < report.step_ns) for f in report.findings] == [
        ("exposed_communication", True)
    ]
