"""The traces and the logged averages of the torch backend."""

import pickle
import re

from tests.agent.harness import exactly, program, read_kineto
from tests.needs import ROOT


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


def test_the_log_takes_no_part_in_training(start):
    """Its handler waits for the last step, which never comes if the training thread is the one to log."""
    source = program("""
        import logging

        class Waiting(logging.Handler):
            def emit(self, record):
                wait_for("trained")
                print(record.getMessage())

        logging.getLogger("torchx_prof").addHandler(Waiting())
        torch.profiler.profile.key_averages = None
        train(9)
        open("trained", "w").close()
    """)
    rank = start(source, steps="2:4,6:7", with_stack=True, log_averages=True).wait()
    assert sorted(re.findall(r"steps (\S+), top operators", rank.log)) == ["2:4", "6:7"]


def test_the_names_of_freed_code_cost_no_table_and_no_window(start):
    source = (ROOT / "tests/programs/freed_code.py").read_text()
    rank = start(source, steps="3:6,9:12", with_stack=True, log_averages=True).wait()
    assert rank.sent("closed", "steps") == [[3, 6], [9, 12]] and len(rank.files("trace")) == 2
    assert len(re.findall(r" 3  aten::addmm$", rank.log, re.MULTILINE)) == 2


def test_memory_snapshot_is_saved_on_a_gpu(start):
    """Without a GPU, the allocator's C functions are stand-ins; torch's Python around them is real."""
    source = program("""
        from torchx_prof.agent import gpu
        gpu.in_use = lambda: True
        torch.cuda.is_current_stream_capturing = lambda: False
        history = []
        torch._C._cuda_isHistoryEnabled = lambda: False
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
