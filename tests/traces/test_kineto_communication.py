from collections import Counter

import pytest

from tests.report.inputs import ALL_REDUCE, MS, RECORDINGS, Kineto, shared
from torchx_prof.traces.communication import nccl_launches
from torchx_prof.traces.kineto import read_kineto
from torchx_prof.traces.model import NONE, Communication, GpuModel

SEND_RECV = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"


def read(tmp_path, built):
    (trace,) = read_kineto(built.write(tmp_path / "t.json"))
    return trace


def calls_of(trace, table):
    return [trace.collectives[n] for n in table.collective[table.start.argsort()].tolist() if n != NONE]


def spans(trace, table):
    columns = (table.name.tolist(), (table.duration // MS).tolist())
    return [(trace.names[name], length) for name, length in zip(*columns, strict=True)]


def stated(operation, inputs=10, outputs=10, ranks="[2, 6]", size=2, **more):
    return {
        "Collective name": operation,
        "dtype": "BFloat16",
        "In msg nelems": inputs,
        "Out msg nelems": outputs,
        "Group size": size,
        "Process Group Name": "5",
        "Process Group Ranks": ranks,
        **{key.replace("_", " "): value for key, value in more.items()},
    }


@pytest.mark.parametrize(
    ("args", "operation", "size", "peer"),
    [
        (stated("_allgather_base", 10, 20), "allgather", 40, None),
        (stated("reduce_scatter_tensor_coalesced", 20, 10), "reducescatter", 40, None),
        (stated("all_to_allv", 10, 30), "alltoall", 20, None),
        (stated("allreduce_barrier", 1, 1), "barrier", 2, None),
        (stated("send", Dst_Rank=6), "send", 20, 6),
        (stated("recv", Src_Rank=2), "recv", 20, 2),
        (stated("gather", dtype="Float8_e4m3fn"), "gather", 10, None),
        (stated("allreduce", dtype=["?"]), "allreduce", None, None),
    ],
)
def test_a_kernel_states_its_call(tmp_path, args, operation, size, peer):
    trace = read(tmp_path, Kineto().kernel(SEND_RECV, 1, 1, **args))
    assert calls_of(trace, trace.gpu) == [(Communication(operation, "5 [2, 6]", (2, 6), 2, size, peer=peer),)]


@pytest.mark.parametrize(
    ("written", "job", "ranks"),
    [
        ("[0, 1, ...]", {"pg_config": [{"pg_name": "5", "ranks": [0, 1, 7, 9]}]}, (0, 1, 7, 9)),
        ("[0, 1, ...]", {"world_size": 4}, (0, 1, 2, 3)),
        ("[]", {"world_size": 4}, (0, 1, 2, 3)),
        ("[1, 3, ..., 7]", {}, (1, 3, 5, 7)),
        ("[0, 1, ..., 9]", {}, ()),
        ("[0, 1, ...]", {"pg_config": [{"pg_name": "5", "ranks": [4, 5, 6, 7]}]}, ()),
    ],
)
def test_a_shortened_list_of_ranks_is_completed_where_it_can_be(tmp_path, written, job, ranks):
    built = Kineto(distributedInfo=job).kernel(ALL_REDUCE, 1, 1, **stated("allreduce", ranks=written, size=4))
    trace = read(tmp_path, built)
    ((call,),) = calls_of(trace, trace.gpu)
    assert (call.ranks, call.size) == (ranks, 4)


def test_a_batch_of_sends_and_receives_shares_one_kernel(tmp_path):
    built = Kineto().add("cpu_op", "record_param_comms", 0, 1, **stated("send", Dst_Rank=6))
    built.add("cpu_op", "record_param_comms", 2, 1, **stated("recv", 4, 4, Src_Rank=6))
    built.range("nccl:coalesced", 4, 2).kernel(SEND_RECV, 9, 1, launch=5)
    built.range("nccl:coalesced", 14, 2).kernel(SEND_RECV, 19, 1, launch=15)
    trace = read(tmp_path, built)
    first, second = calls_of(trace, trace.gpu)
    assert [(call.operation, call.bytes, call.peer) for call in first] == [("send", 20, 6), ("recv", 8, 6)]
    assert second == (Communication("sendrecv"),)


def test_a_ranges_name_gives_the_peer(tmp_path):
    built = Kineto().range("nccl:send 0->1", 0, 2).kernel(SEND_RECV, 1, 1, **stated("send"))
    built.range("nccl:recv 0<-1", 4, 2).kernel(SEND_RECV, 5, 1).kernel(SEND_RECV, 5.5, 1, thread=99)
    trace = read(tmp_path, built)
    (send,), (receive,) = calls_of(trace, trace.gpu)
    assert (send.peer, receive) == (6, Communication("recv", peer_in_group=1))


@pytest.mark.parametrize(
    ("path", "operations"),
    [
        ("param/dlrm-8-ranks/worker1_step_12.1694128201556.pt.trace.json.gz", {"alltoall", "allreduce"}),
        ("hta/trace_filter/sampled_rank-0.json.gz", {"alltoall", "allreduce", "allgather"}),
        ("tracelens/resnet-mi300.json.gz", {"allreduce", "broadcast"}),
    ],
)
def test_kernels_that_state_nothing_get_their_launchers_call(path, operations):
    (trace,) = read_kineto(shared(f"public-traces/{path}"))
    calls = calls_of(trace, trace.gpu)
    assert len(calls) == len(nccl_launches(trace)[0])
    assert {call.operation for (call,) in calls} == operations
    assert all(call.bytes or call.bytes_per_member for (call,) in calls)


def test_a_recordings_buckets_and_gpu():
    (trace,) = read_kineto(RECORDINGS / "torch-straggler/rank0.json.gz")
    assert Counter(call[:5] for (call,) in calls_of(trace, trace.gpu)) == {
        ("allreduce", "0 [0, 1]", (0, 1), 2, size): 5 for size in (4_198_400, 29_415_424, 16_824_320)
    }
    assert trace.gpu_models == {0: GpuModel("NVIDIA H200", (9, 0))}


def test_an_amd_trace_has_its_own_frames_and_no_compute_capability():
    (trace,) = read_kineto(shared("public-traces/tracelens/resnet-mi300.json.gz"))
    assert set(trace.gpu_models.values()) == {GpuModel("AMD Instinct MI300X")}
    assert {name for name, _ in spans(trace, trace.sources)} == {
        f"train_ddp.py:{line}"
        for line in ("82 in train_step", "184 in <module>", "180 in main", "161 in ddp_worker")
    }


def test_only_the_programs_longer_frames_are_sources(tmp_path):
    built = Kineto().step(0, 0, 9).add("python_function", "train.py(3): tiny", 0, 0.01)
    for name in (
        "/home/me/job/train.py(42): save",
        "torch/serialization.py(9): save",
        "/env/lib/python3.12/site-packages/rare/io.py(1): write",
        "json/encoder.py(4): encode",
        "<built-in method write>",
        "<string>(1): <module>",
        "nn.Module: Linear_0",
    ):
        built.add("python_function", name, 1, 2)
    trace = read(tmp_path, built)
    assert (spans(trace, trace.sources), len(trace)) == ([("train.py:42 in save", 2)], 1)


def test_gloos_ranges_are_host_collectives_and_stay_ranges(tmp_path):
    shapes = {"Input Dims": [[3, 4]], "Input type": ["float"]}
    built = Kineto().range("gloo:all_reduce", 0, 1, **shapes).range("gloo:all_gather", 2, 1, **shapes)
    trace = read(tmp_path, built.range("gloo:recvAnySource", 4, 1).range("nccl:all_reduce", 6, 1))
    assert calls_of(trace, trace.host_collectives) == [
        (Communication("allreduce", bytes=48),),
        (Communication("allgather", bytes_per_member=48),),
        (Communication("recv"),),
    ]
    assert len(trace.ranges) == 4


def test_each_process_gets_its_own_marks(tmp_path):
    first = Kineto(pid=10).step(0, 0, 9).range("gloo:send", 1, 1).range("torchx_prof:phase data", 0, 2)
    first.add("cpu_op", "torchx_prof:at train.py:4 in load", 0, 1, tid=3).range("torchx_prof:wait", 3, 4)
    first.range('torchx_prof:comm {"op":"send","group":"0","ranks":"0-2,7","bytes":4096,"peer":2}', 1, 5)
    for bad in ("{", '{"op":3}', '{"op":"send","ranks":"3-1"}', '{"op":"send","ranks":"0-9999999999"}'):
        first.range(f"torchx_prof:comm {bad}", 1, 1)
    first.events += (
        Kineto(pid=11).step(0, 0, 9).range("torchx_prof:phase gc", 0, 3).range("gloo:recv", 1, 1).events
    )
    one, other = read_kineto(first.write(tmp_path / "t.json"))
    assert [
        spans(one, table) for table in (one.phases, one.sources, one.waits, one.ranges, one.operators)
    ] == [
        [("data", 2)],
        [("train.py:4 in load", 1)],
        [("wait", 4)],
        [("ProfilerStep#0", 9), ("gloo:send", 1)],
        [],
    ]
    assert calls_of(one, one.host_collectives) == [
        (Communication("send", "0", (0, 1, 2, 7), 4, 4096, peer=2),)
    ]
    assert (one.dropped_events, other.dropped_events) == (4, 0)
    assert spans(other, other.phases) == [("gc", 3)]
    assert calls_of(other, other.host_collectives) == [(Communication("recv"),)]


def test_ranges_that_never_ended_are_counted_and_left_out(tmp_path):
    built = Kineto().step(0, 0, 9)
    for name in ("epoch", "ProfilerStep#1", "torchx_prof:phase data", "gloo:send"):
        built.range(name, 9, 1, finished=False)
    place = {"pid": 7, "tid": 7}
    built.events += [
        {"ph": "B", "cat": "user_annotation", "name": "open", "ts": 1_000_000, **place},
        {"ph": "B", "cat": "user_annotation", "name": "paired", "ts": 1_001_000, **place},
        {"ph": "E", "ts": 1_004_000, **place},
        {"ph": "E", "ts": 1_005_000, "pid": 7, "tid": 8},
    ]
    trace = read(tmp_path, built)
    assert spans(trace, trace.ranges) == [("ProfilerStep#0", 9), ("paired", 3)]
    assert (trace.unclosed_ranges, len(trace.phases), len(trace.host_collectives)) == (2, 0, 0)
