"""The traces and the logged averages of the torch backend."""

import pickle
import re
from types import SimpleNamespace

from tests.agent.harness import exactly, program, read_kineto
from torchx_prof.agent import averages


def test_defaults_give_a_light_gzipped_trace_that_names_its_rank(start):
    rank = start(program("train(5)"), steps="2:4", rank=5, world_size=8).wait()
    (path,) = rank.files("trace")
    trace = read_kineto(path)
    assert path.name.endswith(".pt.trace.json.gz")
    assert trace["distributedInfo"] == {"rank": 5, "world_size": 8}
    assert len(rank.traces()[0].named("aten::addmm")) == 2 * 2
    assert not any(
        "Input Dims" in e.get("args", {}) or e.get("cat") == "python_function" for e in trace["traceEvents"]
    )
    assert "top operators" not in rank.log
    events = [event["event"] for event in rank.events]
    assert events.index("closing") < events.index("file") < events.index("closed")


def test_options_reach_the_profiler_and_averages_reach_the_log(start):
    options = dict.fromkeys(
        ("record_shapes", "with_stack", "profile_memory", "with_flops", "log_averages"), True
    )
    rank = start(program("train(5)"), steps="2:4", gzip=False, **options).wait()
    (path,) = rank.files("trace")
    trace = read_kineto(path)
    assert path.suffix == ".json" and trace["with_flops"]
    events = trace["traceEvents"]
    assert next(e["args"]["Input Dims"] for e in events if e["name"] == "aten::addmm")[:3] == [
        [8],
        [3, 4],
        [4, 8],
    ]
    assert any(e.get("cat") == "python_function" and e["name"].endswith(": work") for e in events)
    assert any(e["name"] == "[memory]" for e in events)

    tables = dict(re.findall(r"rank 0, steps 2:4, top operators by (.*)\n.*\n((?:.*%.*\n)+)", rank.log))
    assert list(tables) == ["CPU time", "CPU memory"]
    assert len(tables["CPU time"].splitlines()) == 20
    assert re.search(r" 4  aten::addmm$", tables["CPU memory"], re.MULTILINE)
    assert "ProfilerStep" not in rank.log and rank.files("memory") == []


def test_averages_follow_the_programs_logging(start):
    source = program("import logging; logging.basicConfig(filename='own.log')", "train(4)")
    rank = start(source, steps="2:3", log_averages=True).wait()
    assert (rank.folder / "own.log").read_text().count("top operators by CPU time") == 1
    assert "top operators" not in rank.log


def test_gpu_tables_list_operators_and_fall_back_to_kernels():
    def row(key, device, microseconds):
        fields = dict.fromkeys(("cpu_time_total", "cpu_memory_usage", "device_memory_usage"), 0)
        fields["device_time_total"] = microseconds
        own = {f"self_{name}": value for name, value in fields.items()}
        return SimpleNamespace(key=key, count=2, device_type=SimpleNamespace(name=device), **fields, **own)

    kernel = row("gemm\x1b[2J", "CUDA", 4000)
    (table,) = averages.tables([row("aten::add", "CPU", 1000), row("aten::mm", "CPU", 3000), kernel])
    assert [line.split() for line in table.splitlines()[2:]] == [
        ["3.000", "ms", "75.0%", "1.500", "ms", "3.000", "ms", "2", "aten::mm"],
        ["1.000", "ms", "25.0%", "0.500", "ms", "1.000", "ms", "2", "aten::add"],
    ]
    (table,) = averages.tables([kernel])
    assert table.startswith("top operators by GPU time") and table.endswith(r"gemm\x1b[2J")


def test_memory_snapshot_is_saved_on_a_gpu(start):
    """Without a GPU, the allocator's C functions are stand-ins; torch's Python around them is real."""
    source = program("""
        from torchx_prof.agent import gpu
        gpu.in_use = lambda: True
        torch.cuda.is_current_stream_capturing = lambda: False
        history = []
        torch._C._cuda_record_memory_history = lambda enabled, *rest: history.append(enabled)
        torch._C._cuda_memorySnapshot = lambda *_: {"segments": [], "device_traces": [list(history)]}
        train(5)
        assert history == ["all", None]
    """)
    (path,) = start(source, steps="2:4", profile_memory=True).wait().files("memory")
    assert pickle.loads(path.read_bytes()) == {"segments": [], "device_traces": [["all"]]}


def test_ranges_nest_whatever_they_are_around_and_whatever_their_names(start):
    source = program(r"""
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for epoch in range(3):
            with torch.profiler.record_function("epoch"):
                for i in range(3 * epoch, 3 * epoch + 3):
                    work(i)
                    with torchx_prof.range('a "b" \\ \n é🔥'), torch.profiler.record_function("update"):
                        optimizer.step()
    """)
    rank = start(source, steps="2:5,5:8", layers=".").wait()
    first, second = rank.traces()
    assert (first.work, second.work) == (exactly(2, 3, 4), exactly(5, 6, 7))
    for trace in (first, second):
        assert trace.crossing() == []
        assert [len(trace.named(name)) for name in ("epoch", "update", re.escape('a "b" \\ \n é🔥'))] == [
            1,
            3,
            3,
        ]
        assert len(trace.named(r"backward \d")) == 3 * 3
