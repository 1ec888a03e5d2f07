import statistics
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.report.inputs import MS, Kineto, repeated, report_on, rows
from torchx_prof.analysis import intervals
from torchx_prof.analysis.names import COMM_KERNEL
from torchx_prof.analysis.rank import nesting
from torchx_prof.analysis.rank.averages import averages
from torchx_prof.analysis.rank.summarise import summarise
from torchx_prof.analysis.steps import Steps, distorted_edges
from torchx_prof.traces.model import Events, GpuEvents, GpuKind, Trace

# start, length, name, lane
events = st.lists(st.tuples(*(st.integers(0, most) for most in (30, 12, 1, 1))), min_size=1, max_size=14)


def table(listed):
    start, length, name, lane = np.array(listed, np.int64).T
    return Events(start, start + length, name, lane, np.full(len(start), -1))


def parents_by_stack(listed):
    parent = [-1] * len(listed)
    stacks = {0: [], 1: []}
    for row in sorted(range(len(listed)), key=lambda row: (listed[row][0], -listed[row][1])):
        start, length, _, lane = listed[row]
        stack = stacks[lane]
        while stack and not (start < sum(listed[stack[-1]][:2]) >= start + length):
            stack.pop()
        parent[row] = stack[-1] if stack else -1
        stack.append(row)
    return parent


@given(events, st.sampled_from([2, 1000]))
def test_self_times_equal_a_stack_walk(listed, block_rows):
    parent = parents_by_stack(listed)
    naive = [
        row[1] - sum(c[1] for c, p in zip(listed, parent, strict=True) if p == n)
        for n, row in enumerate(listed)
    ]
    with mock.patch.object(intervals, "BLOCK_ROWS", block_rows):
        own, _ = nesting.self_times([table(listed)], merge_repeats=False)
        merged, counted = nesting.self_times([table(listed)], merge_repeats=True)
    assert own.tolist() == naive
    assert merged[counted].sum() == sum(naive)


@given(events, st.sampled_from([3, 1000]))
def test_averages_equal_plain_python(listed, block_rows):
    steps = Steps([0, 1, 2], np.array([0, 10, 20]), np.array([10, 20, 30]), 0)
    with mock.patch.object(intervals, "BLOCK_ROWS", block_rows):
        found = averages(table(listed), ["0", "1"], steps)
    assert {int(row.name) for row in found} == {name for _, _, name, _ in listed}
    for row in found:
        own = [(start, length) for start, length, name, _ in listed if name == int(row.name)]
        lengths = [length for _, length in own]
        per_step = [sum(length for start, length in own if start // 10 == step) for step in range(3)]
        assert (row.count, row.total_ns, row.min_ns, row.max_ns) == (
            len(own),
            sum(lengths),
            min(lengths),
            max(lengths),
        )
        assert row.per_step_ns == statistics.median(per_step)


@given(st.lists(st.tuples(*(st.integers(0, most) for most in (40, 12, 1, 3))), min_size=1, max_size=12))
def test_the_breakdown_equals_counting_ticks(listed):
    base, none = table(listed), Events.join([])
    gpu = GpuEvents(**vars(base), kind=base.lane, device=base.name * 0, collective=base.correlation)
    (window,) = summarise([Trace("nsys", 1, ["gemm", "ncclKernel_AllReduce"], gpu, none, none, none)])
    compute, comm, memory = set(), set(), set()
    for start, length, name, kind in listed:
        chosen = memory if kind >= GpuKind.COPY else comm if name and kind == GpuKind.KERNEL else compute
        chosen |= set(range(start, start + length))
    totals = window.devices[0].totals
    assert (totals.compute_ns, totals.comm_ns, totals.exposed_comm_ns) == (
        len(compute),
        len(comm),
        len(comm - compute),
    )
    assert totals.exposed_memory_ns == len(memory - comm - compute)
    assert totals.idle_ns == base.end.max() - base.start.min() - len(compute | comm | memory)


@pytest.mark.parametrize(
    "name",
    [
        "ncclAllReduceRingLLKernel_sum_f32(ncclColl)",
        "ncclKernel_AllGather_RING_LL_Sum_int8_t(ncclWorkElem)",
        "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)",
        "void rccl_main_kernel<1, false>(ncclDevComm*, unsigned long, ncclWork*)",
        "_Z42ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_tP11ncclDevComm",
    ],
)
def test_communication_kernels_are_known(name):
    assert COMM_KERNEL.search(name)
    assert not COMM_KERNEL.search(f"void my_gemm<{name}>()")


def test_other_communication_kernels_can_be_named(tmp_path):
    trace = Kineto().kernel("deep_ep::dispatch", 0, 5).kernel("gemm", 5, 1)
    assert report_on(tmp_path, trace).ranks[0].comm_ns == 0
    assert report_on(tmp_path, trace, comm_kernels="^deep_ep").ranks[0].comm_ns == 5 * MS


def test_a_range_gets_the_kernels_that_autograd_launches_for_it(tmp_path):
    def fill(trace, now):
        trace.range("backward", now + 10, 10).range("logger", now + 10, 10, tid=99)
        trace.kernel("grad", now + 50, 7, launch=now + 12, thread=42).kernel(
            "later", now + 60, 3, launch=now + 21
        )

    found = rows(report_on(tmp_path, repeated(fill)).ranks[0], "ranges")
    assert {name: row.gpu_ns for name, row in found.items()} == {"backward": 28 * MS, "logger": 0}


def test_the_profilers_steps_win_over_the_programs_own(tmp_path):
    trace = repeated(lambda trace, now: trace.range(f"step {now + 500}", now + 30, 100))
    assert [step.step for step in report_on(tmp_path, trace).ranks[0].steps] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("durations", "distorted"),
    [
        ([100], set()),
        ([100, 105, 98], set()),
        ([700, 100, 100, 400], {0, 3}),
        ([100, 1], {1}),
        ([100, 900, 100, 100, 100], set()),
    ],
)
def test_only_the_edges_of_a_window_count_as_distorted(durations, distorted):
    assert distorted_edges(durations) == distorted
