import gzip
import itertools
import json
import shutil
from collections import Counter, defaultdict
from decimal import Decimal

import pytest

from tests.report.inputs import NASTY, RECORDINGS, Kineto, data_parallel, write_job
from tests.report.runs import Run
from torchx_prof.cli.main import main


def timeline(source, out, *options, code=0):
    assert main(["timeline", str(source), "-o", str(out), *options]) == code
    data = gzip.decompress(out.read_bytes()) if out.suffix == ".gz" else out.read_bytes()
    return json.loads(data, parse_float=Decimal)["traceEvents"]


def ends(events, rank, name):
    return sorted(e["ts"] + e["dur"] for e in events if e["pid"] == rank + 1 and e["name"].startswith(name))


def test_a_real_job_keeps_every_kernel_and_its_collectives_end_together(tmp_path, nsys):
    events = timeline(RECORDINGS / "nsys-straggler", tmp_path / "t.json.gz", "--nsys", nsys)
    assert Counter(event["pid"] for event in events if event.get("cat") == "kernel") == {1: 3125, 2: 3125}
    pairs = list(zip(*(ends(events, rank, "ncclDevKernel") for rank in (0, 1)), strict=True))
    assert len(pairs) == 15
    assert max(abs(first - second) for first, second in pairs) < 4000
    assert {e["bind_id"] for e in events if e.get("flow_in")} == {
        e["bind_id"] for e in events if e.get("flow_out")
    }
    assert "GPU 0 sm_active_pct" in {event["name"] for event in events if event["ph"] == "C"}


def test_wrong_clocks_are_corrected_exactly(tmp_path):
    job = write_job(
        tmp_path / "job", data_parallel(3, data=lambda r, s: 1 + 9 * r, clock=lambda rank: 7777.001 * rank)
    )
    events = timeline(job, tmp_path / "t.json")
    assert ends(events, 0, "nccl") == ends(events, 1, "nccl") == ends(events, 2, "nccl")
    assert min(event["ts"] for event in events if "ts" in event) == 0


def test_hosts_without_collectives_are_aligned_by_their_steps(tmp_path):
    traces = [Kineto(rank, 5000 * rank).step(0, 0, 10).step(1, 10, 10) for rank in range(2)]
    events = timeline(write_job(tmp_path / "job", traces), tmp_path / "t.json")
    assert ends(events, 0, "step") == ends(events, 1, "step") == [10_000, 20_000]


def test_filters(tmp_path):
    job = write_job(tmp_path / "job", data_parallel(4))
    events = [
        e
        for e in timeline(job, tmp_path / "t.json", "--ranks", "0,2-3", "--steps", "1:3,4")
        if e["ph"] == "X"
    ]
    assert Counter(event["pid"] for event in events if event["name"] == "matmul") == {1: 3, 3: 3, 4: 3}
    assert {event["name"] for event in events if event["cat"] == "step"} == {"step 1", "step 2", "step 4"}


def test_kernels_that_overlap_get_tracks_of_their_own(tmp_path):
    trace = Kineto().kernel(NASTY, 0, 10).kernel(NASTY, 5, 10).kernel(NASTY, 12, 10)
    tracks = defaultdict(list)
    for event in timeline(trace.write(tmp_path / "in.json"), tmp_path / "t.json"):
        if event["name"] == NASTY:
            tracks[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert sorted(map(len, tracks.values())) == [1, 2]
    assert all(a[1] <= b[0] for track in tracks.values() for a, b in itertools.pairwise(track))


def test_a_run_without_its_traces_gives_steps_and_collectives(tmp_path, capsys):
    run = Run(tmp_path / "run", 2).fill(data_parallel(2))
    assert len(ends(timeline(run.path, tmp_path / "t.json"), 1, "matmul")) == 5
    shutil.rmtree(run.path / "attempt-0/window-0/traces")
    events = timeline(run.path, tmp_path / "t.json", code=1)
    assert [len(ends(events, 1, name)) for name in ("step", "allreduce", "matmul")] == [5, 5, 0]
    assert "Ranks 0-1: only steps and collectives" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--ranks=9", "Choose among ranks 0-1"),
        ("--steps=9", "Choose among steps 0-4"),
        ("--steps=3:3", "--steps is '3:3'"),
        ("--ranks=a", "--ranks is 'a'"),
        ("--ranks=", "--ranks is ''"),
    ],
)
def test_a_bad_filter_writes_nothing(tmp_path, capsys, option, message):
    job = write_job(tmp_path / "job", data_parallel(2))
    assert main(["timeline", str(job), "-o", str(tmp_path / "t.json"), option]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "t.json").exists()


def test_the_agents_marks_have_tracks_of_their_own(tmp_path):
    trace = Kineto(0).step(0, 0, 10).step(1, 10, 10).range("torchx_prof:phase data", 0, 2)
    trace.range("torchx_prof:phase forward", 10, 8).range("torchx_prof:phase gc", 11, 2)
    trace.range("torchx_prof:at train.py:3 in main", 5, 10).range("torchx_prof:wait", 14, 2)
    trace.range('torchx_prof:comm {"op":"send","peer":2}', 12, 3).range(
        'torchx_prof:comm {"op":"barrier"}', 13, 3
    )
    events = timeline(trace.write(tmp_path / "in.json"), tmp_path / "t.json", "--steps", "1")
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert [(tracks[event["tid"]], event["name"]) for event in events if event["ph"] == "X"] == [
        ("steps", "step 1"),
        ("phases", "forward"),
        ("phases", "gc"),
        ("source lines", "train.py:3 in main"),
        ("host communication", "send to rank 2"),
        ("host communication (2)", "barrier"),
        ("waits for communication", "wait"),
    ]
