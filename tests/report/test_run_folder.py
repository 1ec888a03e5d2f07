import gzip
import subprocess
import sys

import pytest

from tests.report.inputs import MS, RECORDINGS, Kineto, data_parallel
from tests.report.runs import Run
from torchx_prof.errors import BadInput
from torchx_prof.report.api import load_report
from torchx_prof.rundir.tensor_stats import Key, Moments, write_file
from torchx_prof.workers.reduce import write_summary


def statuses(report):
    return [(rank.rank, rank.status) for rank in report.ranks]


def test_summaries_alone_give_the_report_of_the_traces(tmp_path, nsys, monkeypatch):
    folder = RECORDINGS / "nsys-straggler"
    monkeypatch.setenv("TORCHX_PROF_NSYS", nsys)
    Run(tmp_path, 2).fill(sorted(folder.iterdir()))
    direct = load_report(folder).to_json()
    monkeypatch.setenv("TORCHX_PROF_NSYS", "/no/nsys")
    assert "needs nsys" in load_report(folder).ranks[0].reason
    merged = load_report(tmp_path).to_json()
    for report in (direct, merged):
        del report["name"], report["attempt"], report["run"]
        for rank in report["ranks"]:
            del rank["files"], rank["exit_code"]
    assert merged == direct
    assert load_report(tmp_path / "attempt-0/window-0/data").stragglers[0].rank == 1


def test_a_running_job_reports_its_saved_windows(tmp_path):
    run = Run(tmp_path, 4)
    run.rank(0, run.window(0, data_parallel(1)[0]), state="running", exit_code=None)
    run.rank(1, state="running", status="missing", exit_code=None).rank(
        2, status="not_profiled", reason="not asked"
    )
    report = load_report(tmp_path)
    assert statuses(report) == [(0, "complete"), (1, "missing"), (2, "not_profiled"), (3, "missing")]
    assert all(rank.reason for rank in report.ranks[1:])
    assert (report.step_ns, report.complete, report.to_json()["running"]) == (63 * MS, False, True)


@pytest.mark.parametrize("summary", [True, False])
def test_only_finished_steps_count(tmp_path, summary):
    run = Run(tmp_path, 1)
    window = run.window(0, data_parallel(1)[0], steps=[0, 1], summary=summary, status="partial")
    report = load_report(run.rank(0, window, status="partial", reason="cancelled", exit_code=143).path)
    (rank,) = report.ranks
    assert report.notes == ["Rank 0: the program exited with 143"]
    assert [step.step for step in rank.steps] == [0, 1]
    assert (rank.status, rank.reason, rank.exit_code, rank.host) == ("partial", "cancelled", 143, "node0")


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: data[:-50], "ends early"),
        (lambda data: gzip.compress(gzip.decompress(data).replace(b'"format":2', b'"format":3')), "upgrade"),
        (
            lambda data: gzip.compress(gzip.decompress(data).replace(b'"step_index":4', b'"step_index":9')),
            "do not fit",
        ),
    ],
)
def test_a_bad_summary_falls_back_on_the_trace(tmp_path, damage, reason):
    run = Run(tmp_path, 1)
    run.rank(0, window := run.window(0, data_parallel(1)[0]))
    summary = run.file(window, "summary")
    summary.write_bytes(damage(summary.read_bytes()))
    assert [(rank.status, rank.kernel_count) for rank in load_report(tmp_path).ranks] == [("complete", 10)]
    run.file(window, "trace").unlink()
    (rank,) = load_report(tmp_path).ranks
    assert (rank.status, reason in rank.reason) == ("unreadable", True)


def test_a_lost_window_makes_a_rank_partial(tmp_path):
    run, trace = Run(tmp_path, 1), data_parallel(1)[0]
    run.rank(0, run.window(0, trace), lost := run.window(0, trace, index=1, summary=False))
    run.file(lost, "trace").unlink()
    (rank,) = load_report(tmp_path).ranks
    assert (rank.status, rank.kernel_count, "is not there" in rank.reason) == ("partial", 10, True)


def test_the_latest_attempt_with_data_is_the_default(tmp_path):
    Run(tmp_path, 1, attempt=0).fill(data_parallel(1, steps=2))
    Run(tmp_path, 1, attempt=1).fill(data_parallel(1, steps=3))
    Run(tmp_path, 1, attempt=2).rank(0, status="missing", reason="requeued")
    assert [len(load_report(tmp_path, attempt=n).ranks[0].steps) for n in (None, 0, 2)] == [3, 2, 0]
    assert "attempt 2 has no data" in str(load_report(tmp_path))
    with pytest.raises(BadInput, match=r"no attempt 5.*\[0, 1, 2\]"):
        load_report(tmp_path, attempt=5)


def test_a_launchers_processes_keep_their_own_ranks(tmp_path):
    traces = data_parallel(4, data=lambda rank, step: 31 if rank == 3 else 1)
    for trace in traces:
        for event in trace.events:
            event["pid"] = (
                100 + trace.header["distributedInfo"]["rank"] if event["pid"] == 7 else event["pid"]
            )
    run = Run(tmp_path, 2)
    run.rank(0, run.window(0, traces[1], traces[0])).rank(1, run.window(1, traces[3], traces[2]))
    report = load_report(tmp_path)
    assert [(rank.rank, rank.host) for rank in report.ranks] == [
        (0, "node0"),
        (1, "node0"),
        (2, "node1"),
        (3, "node1"),
    ]
    assert [straggler.rank for straggler in report.stragglers] == [3]


def test_other_communication_kernels_read_the_traces_again(tmp_path):
    Run(tmp_path, 1).fill([Kineto().kernel("dispatch", 0, 5)])
    assert load_report(tmp_path, comm_kernels="dispatch").ranks[0].comm_ns == 5 * MS


def test_nvml_metrics_say_why_they_are_not_from_nsys(tmp_path):
    Run(tmp_path, 1).with_nvml(data_parallel(1)[0], sm_active_pct=[10, None, 30], power_w=[None] * 3)
    report = load_report(tmp_path)
    (metrics,) = report.ranks[0].gpu_metrics
    assert (metrics["source"], metrics["sm_active_pct"], metrics["tensor_active_pct"]) == (
        "nvml-gpm",
        20,
        None,
    )
    assert "from nvml-gpm, not nsys: DCGM holds the counters" in str(report)


def test_tensor_statistics_are_merged_and_damage_is_a_note(tmp_path):
    run = Run(tmp_path, 3)
    for rank, trace in enumerate(data_parallel(3)):
        window = run.window(rank, trace)
        path = run.add_file(window, rank, "tensors", "tensors.json", b"{")
        if rank < 2:
            write_file(path, ["max"], {Key(1, "fc", "activation"): Moments(finite=4, max=rank + 0.5)})
        run.add_file(window, rank, "nvml", "nvml.json", b"[]")
        run.rank(rank, window)
    report = load_report(tmp_path)
    assert report.tensor_stats == [{"step": 1, "layer": "fc", "tensor": "activation", "count": 8, "max": 1.5}]
    assert "fc activation" in str(report)
    assert [sum(word in note for note in report.notes) for word in ("tensor statistics", "NVML")] == [1, 3]


def test_a_run_folder_is_not_mixed_with_other_paths(tmp_path):
    run = Run(tmp_path / "run", 1).fill(data_parallel(1))
    with pytest.raises(BadInput, match="Give it alone"):
        load_report(run.path, RECORDINGS / "torch-straggler")
    with pytest.raises(BadInput, match="holds the run folder"):
        load_report(tmp_path)


def test_reducing_a_foreign_file_writes_nothing(tmp_path):
    (tmp_path / "t.json").write_text("hello")
    with pytest.raises(BadInput, match=r"t\.json cannot be read"):
        write_summary(tmp_path / "t.json", tmp_path / "out", rank=0, host="h", steps=None)
    assert [path.name for path in tmp_path.iterdir()] == ["t.json"]


def test_reducing_needs_no_rendering_packages():
    code = "import sys, torchx_prof.workers.reduce; print({'rich', 'jinja2', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("stated", "numbers"),
    [
        ([[3, 2], [0, 1]], {"node0": [2, 3], "node1": [0, 1]}),
        ([[1], [0]], {"node0": [1], "node1": [0]}),
        ([[], [0, 1]], {"node0": [2], "node1": [0, 1]}),
        ([[0, 1], [0, 1]], {"node0": [0, 1], "node1": [2, 3]}),
    ],
)
def test_launched_processes_have_the_ranks_that_their_launcher_gave(tmp_path, stated, numbers):
    run = Run(tmp_path, 2)
    for task, ranks in enumerate(stated):
        traces = [Kineto(pid=100 + local) for local in range(len(ranks))]
        for trace in traces:
            trace.step(0, 0, 10)
        launched = {str(100 + local): rank for local, rank in enumerate(ranks)}
        run.rank(task, *([run.window(task, *traces)] if ranks else []), launched_ranks=launched)
    found = load_report(tmp_path).job.ranks
    assert {host: [rank.rank for rank in found if rank.host == host] for host in numbers} == numbers
    if stated[0] == [3, 2]:
        assert [rank.windows[0].pid for rank in found] == [100, 101, 101, 100]
