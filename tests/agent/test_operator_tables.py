"""The log's tables against PyTorch's own `key_averages()`."""

import gzip
import io
import json

import pytest

from tests.agent.harness import program
from tests.needs import ROOT
from torchx_prof.agent.backends import operator_tables
from torchx_prof.agent.backends.operator_tables import add_up, read_events, tables

RECORDINGS = ROOT / "tests" / "data" / "recordings"


@pytest.mark.parametrize("chunk", [997, 2**20])
def test_a_gpu_trace_gives_pytorchs_figures(monkeypatch, chunk):
    monkeypatch.setattr(operator_tables, "_CHUNK", chunk)
    with gzip.open(RECORDINGS / "torch-straggler/rank0.json.gz", "rt") as trace:
        operators, _ = add_up(read_events(trace))
    theirs = json.loads(
        gzip.decompress((RECORDINGS / "torch-straggler.rank0.key_averages.json.gz").read_bytes())
    )
    theirs = [row for row in theirs if row["key"].startswith("aten::")]
    assert len(theirs) > 30
    for row in theirs:
        ours = operators[row["key"]]
        figures = [
            costs[name] / 1000
            for name in ("CPU time", "GPU time")
            for costs in (ours.own, ours.with_children)
        ]
        wanted = [row[name] for name in ("self_cpu_us", "cpu_total_us", "self_device_us", "device_total_us")]
        assert (ours.calls, figures) == (row["count"], pytest.approx(wanted, rel=0.01, abs=1)), row["key"]


def test_memory_is_counted_as_pytorch_does(start):
    source = program("""
        import inspect, json
        print(inspect.signature(torch.autograd.profiler_util.MemRecordsAcc.in_interval))
        with torch.profiler.profile(profile_memory=True) as profiler:
            train(3)
        profiler.export_chrome_trace("trace.json")
        rows = {row.key: [row.self_cpu_memory_usage, row.cpu_memory_usage] for row in profiler.key_averages()}
        json.dump({key: row for key, row in rows.items() if key.startswith("aten::")}, open("theirs", "w"))
    """)
    rank = start(source, agent=False).wait()
    if "start_us" in rank.log:
        pytest.skip("this torch's key_averages() rounds times, so it gives some memory to the wrong operator")
    folder = rank.folder
    with open(folder / "trace.json") as trace:
        operators, _ = add_up(read_events(trace))
    theirs = json.loads((folder / "theirs").read_text())
    assert theirs["aten::addmm"][0] > 0
    assert {
        key: [operators[key].own["CPU memory"], operators[key].with_children["CPU memory"]] for key in theirs
    } == theirs


def test_kernels_show_where_there_are_no_operators_and_a_broken_name_costs_only_its_event():
    event = '{"ph": "X", "cat": "kernel", "name": "%s", "tid": 7, "ts": 1, "dur": 2000},'
    trace = io.StringIO('{"traceEvents": [' + event % "gemm\x1b[2J" + event % 'a"b' + event % "gemm\x1b[2J")
    (table,) = tables(*add_up(read_events(trace)))
    assert table.startswith("top operators by GPU time")
    (row,) = table.splitlines()[2:]
    assert row.split() == ["4.000", "ms", "100.0%", "2.000", "ms", "4.000", "ms", "2", r"gemm\x1b[2J"]
