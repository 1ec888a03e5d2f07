import pytest

from tests.report.inputs import Kineto
from torchx_prof.traces.kineto import read_kineto
from torchx_prof.traces.model import GpuKind, Unreadable


def read_text(tmp_path, text):
    (tmp_path / "t.json").write_text(text)
    return read_kineto(tmp_path / "t.json")


@pytest.mark.parametrize(
    ("written", "nanoseconds"),
    [
        ("1669783687464181", 1669783687464181000),
        ("1712195495519689.047", 1712195495519689047),
        ("7305911916845.247", 7305911916845247),
    ],
)
def test_times_stay_exact(tmp_path, written, nanoseconds):
    (trace,) = read_text(tmp_path, f'[{{"cat": "cpu_op", "name": "a", "ts": {written}, "dur": 0.001}}]')
    assert (trace.operators.start.tolist(), trace.operators.end.tolist()) == (
        [nanoseconds],
        [nanoseconds + 1],
    )


def test_impossible_times_are_dropped_and_counted(tmp_path):
    times = ['1, "dur": 2', '1, "dur": -5', '1e300, "dur": 1', f'{10**400}, "dur": 1', '"soon", "dur": 1']
    (trace,) = read_text(
        tmp_path, "[" + ",".join(f'{{"cat": "kernel", "ts": {time}}}' for time in times) + "]"
    )
    assert (len(trace.gpu), trace.dropped_events) == (1, 4)


def test_pytorch_1_categories(tmp_path):
    old = Kineto().add("Operator", "aten::mm", 0, 2).add("Runtime", "cudaLaunchKernel", 0, 1)
    old.add("Kernel", "k", 1, 1, "stream 7", 3).add("Memcpy", "Memcpy HtoD", 2, 1, "stream 7", 3)
    (trace,) = read_text(tmp_path, old.text())
    assert (len(trace.operators), len(trace.calls)) == (1, 1)
    assert (trace.gpu.kind.tolist(), trace.gpu.device.tolist()) == ([GpuKind.KERNEL, GpuKind.COPY], [3, 3])


def test_a_merged_file_is_split_by_process(tmp_path):
    first = Kineto(pid=10).step(0, 0, 9).kernel("a", 1, 1, device=0)
    first.events += (
        Kineto(pid=11).step(0, 0, 9).kernel("b", 1, 1, device=1).kernel("b", 3, 1, device=1).events
    )
    traces = read_text(tmp_path, first.text())
    assert [(t.pid, t.gpu.device.tolist(), len(t.calls)) for t in traces] == [(10, [0], 1), (11, [1, 1], 2)]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"name": "package"}', "no `traceEvents`"),
        ("[1, 2, 3]", "no `traceEvents`"),
        ('{"traceEvents": [{"ph": "X", "cat": "blink", "ts": 1, "dur": 1}]}', "none of its events"),
        ('{"schemaVersion": 2, "traceEvents": []}', "schema 2.*upgrade"),
    ],
)
def test_other_json_is_refused(tmp_path, text, reason):
    with pytest.raises(Unreadable, match=reason):
        read_text(tmp_path, text)
