import contextlib
import json
import sqlite3

import pytest

from tests.report.inputs import RECORDINGS, shared
from tests.traces.test_kineto_communication import SEND_RECV, calls_of
from torchx_prof.report.load.trace_file import read_traces
from torchx_prof.traces.model import Communication, GpuModel
from torchx_prof.traces.nsys import read_nsys

ID = 2**64 - 59
NCCL, AGENT = 1, 2


class Export:
    """The few tables of an export that ranges and launches need."""

    def __init__(self):
        self.ranges, self.kernels = [(0, None, 75, "NCCL", 1 << 24, NCCL, None)], []

    def range(self, text, start, end, domain=0, payload=None, pid=1):
        self.ranges.append((start, end, 59, text, pid << 24 | 1, domain, payload))
        return self

    def agent(self):
        self.ranges.append((0, None, 75, "torchx_prof", 1 << 24, AGENT, None))
        return self

    def nccl(self, name, start, size=None, peer=None, group=ID):
        payload = {"NCCL communicator ID": group, "Message size [bytes]": size, "Peer rank": peer}
        return self.range(name, start, start + 8, NCCL, json.dumps(payload) if size else None)

    def kernel(self, name, launch):
        self.kernels.append((name, launch))
        return self

    def read(self, tmp_path):
        with contextlib.closing(sqlite3.connect(tmp_path / "t.sqlite")) as database, database:
            database.executescript(
                "CREATE TABLE StringIds (id, value);"
                "CREATE TABLE NVTX_EVENTS (start, end, eventType, text, globalTid, domainId, jsonText);"
                "CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, nameId, globalTid, correlationId);"
                "CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL "
                "(start, end, demangledName, shortName, streamId, correlationId, deviceId, globalPid)"
            )
            database.executemany("INSERT INTO NVTX_EVENTS VALUES (?, ?, ?, ?, ?, ?, ?)", self.ranges)
            for tie, (name, launch) in enumerate(self.kernels):
                for table, row in {
                    "StringIds": (tie, name),
                    "CUPTI_ACTIVITY_KIND_RUNTIME": (launch, launch + 1, -1, 1 << 24 | 1, tie),
                    "CUPTI_ACTIVITY_KIND_KERNEL": (launch + 500, launch + 600, tie, tie, 7, tie, 0, 1 << 24),
                }.items():
                    database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
        return read_nsys(tmp_path / "t.sqlite")


def test_a_source_mark_begins_as_much_earlier_as_its_payload_says(tmp_path):
    export = (
        Export().range("torchx_prof:at a.py:1 in f", 100, 900).range("torchx_prof:at a.py:2 in f", 900, 950)
    )
    export.range("step 1", 0, 1000).read(tmp_path)
    with contextlib.closing(sqlite3.connect(tmp_path / "t.sqlite")) as database, database:
        database.execute("ALTER TABLE NVTX_EVENTS ADD int64Value")
        database.execute("UPDATE NVTX_EVENTS SET int64Value = 700 WHERE start IN (0, 900)")
    (trace,) = read_nsys(tmp_path / "t.sqlite")
    assert (trace.sources.start.tolist(), trace.sources.end.tolist()) == ([100, 200], [200, 950])
    assert trace.ranges.start.tolist() == [0]


def test_a_recordings_payloads_give_its_buckets(nsys):
    ranks = [read_traces(RECORDINGS / f"nsys-straggler/rank{rank}.nsys-rep", nsys)[0] for rank in (0, 1)]
    sizes = (4_198_400, 29_415_424, 16_824_320)
    for trace in ranks:
        assert calls_of(trace, trace.gpu) == 5 * [
            (Communication("allreduce", "14479131224090802790", bytes=size),) for size in sizes
        ]
        assert trace.gpu_models == {0: GpuModel("NVIDIA H200", (9, 0))}


def test_an_export_without_payloads_still_tells_an_all_to_all():
    traces = read_nsys(shared("public-traces/nsys-ai/mfu_2gpu_before.sqlite"))
    calls = [calls for trace in traces for calls in calls_of(trace, trace.gpu)]
    # Of 33 kernels on each of the two GPUs, one has no launch in the file.
    assert calls == 64 * [(Communication("alltoall"),)]


def test_grouped_calls_share_the_kernel_that_the_outermost_group_launches(tmp_path):
    export = Export().nccl("ncclGroupStart", 0).nccl("ncclSend", 10, 99, 5).nccl("ncclGroupEnd", 20)
    export.nccl("ncclGroupStart", 30).nccl("ncclGroupStart", 40).nccl("ncclSend", 50, 16, 1)
    export.nccl("ncclGroupEnd", 60).nccl("ncclRecv", 70, 32, 3).nccl("ncclGroupEnd", 80).kernel(SEND_RECV, 82)
    export.nccl("ncclAllGather", 90, 64).kernel("cast", 91).kernel("ncclDevKernel_Generic", 93)
    export.nccl("ncclBroadcast", 100).kernel("ncclDevKernel_Generic", 101).kernel(
        "ncclDevKernel_Generic", 120
    )
    (trace,) = export.read(tmp_path)
    assert calls_of(trace, trace.gpu) == [
        (
            Communication("send", str(ID), bytes=16, peer_in_group=1),
            Communication("recv", str(ID), bytes=32, peer_in_group=3),
        ),
        (Communication("allgather", str(ID), bytes_per_member=64),),
        (Communication("broadcast"),),
    ]


def test_a_group_of_several_kernels_is_divided_only_as_far_as_it_is_known(tmp_path):
    export = Export().nccl("ncclGroupStart", 0).nccl("ncclSend", 10, 4, 1, 7).nccl("ncclRecv", 20, 4, 1, 8)
    export.nccl("ncclAllReduce", 30, 12).nccl("ncclGroupEnd", 40).kernel(SEND_RECV, 41).kernel(SEND_RECV, 42)
    (trace,) = export.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", 43).read(tmp_path)
    assert calls_of(trace, trace.gpu) == [
        *2 * [(Communication("sendrecv"),)],
        (Communication("allreduce", str(ID), bytes=12),),
    ]


@pytest.mark.parametrize(("prefix", "domain"), [("", AGENT), ("torchx_prof:", AGENT), ("torchx_prof:", 0)])
def test_the_agents_marks_are_no_ranges(tmp_path, prefix, domain):
    export = Export().agent().range("step 0", 0, 100).range("step 0", 0, 100, pid=2)
    for text in ("phase forward", "at a.py:1 in f", "wait", 'comm {"op":"allreduce","group":"0"}', "comm ["):
        export.range(prefix + text, 10, 20, domain)
    one, other = export.read(tmp_path)
    tables = (one.ranges, one.phases, one.sources, one.waits, one.host_collectives)
    assert [[one.names[name] for name in table.name] for table in tables] == [
        [name] for name in ("step 0", "forward", "a.py:1 in f", "wait", "allreduce")
    ]
    assert calls_of(one, one.host_collectives) == [(Communication("allreduce", "0"),)]
    assert (one.dropped_events, len(other.phases), other.dropped_events) == (1, 0, 0)


@pytest.mark.parametrize(("has_margins", "count"), [(False, 2), (True, 1)])
def test_the_programs_unclosed_ranges_are_counted(tmp_path, has_margins, count):
    export = (Export().agent() if has_margins else Export()).range("step 0", 10, 100)
    export.range("never popped", 50, None).range("after the last step", 110, None)
    for own in ("step 1", "torchx_prof:window", "torchx_prof:phase data"):
        export.range(own, 60, None)
    assert [trace.unclosed_ranges for trace in export.read(tmp_path)] == [count]
