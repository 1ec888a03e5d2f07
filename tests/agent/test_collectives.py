"""The marks of gloo's calls and of the waits for them, in a job of three ranks."""

import json

import pytest

from tests.agent.harness import program
from torchx_prof.notation import COMM_MARK, PHASE_MARK, WAIT_MARK

pytestmark = pytest.mark.slow

LATE_MS = 400
PARTS = ("calls", "ddp", "buffers", "functional", "fsdp", "pipeline", "unmarked")
JOB = f"""
    import copy, threading
    import torch.distributed as dist
    from torch.distributed import _functional_collectives as functional, pipelining
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel
    from torch.testing._internal.distributed import fake_pg

    # These have other names in an older torch.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    share_of = getattr(functional, "reduce_scatter_single", None) or functional.reduce_scatter_tensor
    # There 1F1B also waits for only the last call of a batch, and so hangs on gloo, with no agent too.
    waits_for_all = hasattr(pipelining.schedules, "_wait_batch_p2p")
    Schedule = pipelining.Schedule1F1B if waits_for_all else pipelining.ScheduleGPipe

    rank = int(os.environ["ME"])
    join_process_group(rank, 3, os.environ["STORE"])
    pair, aside = dist.new_group([1, 2]), dist.new_group()
    not_gloo = dist.new_group(backend="fake")

    def be_late():
        time.sleep({LATE_MS / 1000} * (rank == 1))

    def calls():
        one, three = torch.full((2,), rank + 1.0), torch.arange(6.0)
        dist.all_reduce(one)
        all_gather(three, one)
        dist.all_gather(list(torch.empty(3, 2)), one)
        reduce_scatter(one, three)
        dist.all_to_all_single(three, three.clone())
        dist.broadcast(one, 2)
        dist.reduce(one.clone(), 0)
        dist.gather(one, list(torch.empty(3, 2)) if rank == 0 else None)
        dist.scatter(one, list(torch.ones(3, 2)) if rank == 0 else None)
        dist.monitored_barrier()
        with torch.inference_mode():
            work = dist.all_reduce(torch.ones(1), async_op=True)
        be_late()
        work.wait()
        if rank:
            (dist.send if rank == 1 else dist.recv)(one, 3 - rank, group=pair)
        try:
            dist.broadcast(one, group_src=7)
            sys.exit("torch's own error was lost")
        except (ValueError, RuntimeError) as error:
            return one.tolist(), three.tolist(), type(error), str(error)

    def update(net, late=lambda: None):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        loss = net(torch.randn(3, 4)).square().mean()
        late()
        loss.backward()
        optimizer.step()
        return loss.item(), net(torch.ones(3, 4)).tolist()

    def with_functional():
        be_late()
        whole = functional.all_reduce(torch.ones(3), "sum", dist.group.WORLD).tolist()
        share = share_of(torch.ones(3), "sum", 0, dist.group.WORLD).tolist()
        time.sleep(0.1)
        return whole, share

    def unmarked():
        dist.all_reduce(torch.ones(1), group=not_gloo)
        thread = threading.Thread(target=dist.barrier, args=(aside,))
        thread.start()
        thread.join()

    def prepare():
        torch.manual_seed(rank)
        ddp = DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1e-5)
        # DDP sorts its buckets in the second step.
        update(ddp), update(ddp)
        normed = DistributedDataParallel(torch.nn.BatchNorm1d(4))
        sharded = fully_shard(copy.deepcopy(model))
        stage = pipelining.PipelineStage(torch.nn.Linear(4, 4), rank, 3, torch.device("cpu"))
        schedule = Schedule(stage, 3, loss_fn=torch.nn.functional.mse_loss)

        def pipeline():
            losses, data = [], torch.randn(6, 4)
            schedule.step(*[data][: rank == 0], **(dict(target=data, losses=losses) if rank == 2 else dict()))
            return [loss.item() for loss in losses], stage.submod.weight.grad.tolist()

        def buffers():
            time.sleep({LATE_MS / 1000} * (rank == 0))
            return normed(torch.randn(3, 4)).tolist()

        pipeline()
        late_ddp, fsdp = lambda: update(ddp, be_late), lambda: update(sharded)
        return calls, late_ddp, buffers, with_functional, fsdp, pipeline, unmarked

    def run(parts, between):
        torch.manual_seed(rank)
        results = []
        for part in parts:
            results.append(part())
            dist.barrier()
            between()
        return results

    torchx_prof.step()
    outside = run(prepare(), lambda: None)
    parts = prepare()
    torchx_prof.step()
    # A step in which the ranks meet, after their profilers' starts.
    dist.barrier()
    torchx_prof.step()
    assert run(parts, torchx_prof.step) == outside
"""


class Part:
    """One rank's marks in one part of the job, without the barrier that ends it."""

    def __init__(self, trace, step):
        *self.marks, barrier = trace.marked(COMM_MARK, step)
        self.calls = [json.loads(mark.name) for mark in self.marks]
        self.waits = [wait for wait in trace.marked(WAIT_MARK, step) if wait.start < barrier.start]
        self.waited = sum(wait.end - wait.start for wait in self.waits)
        self.phases = [mark.name for mark in trace.marked(PHASE_MARK, step) if mark.name != "gc"]

    def field(self, *names):
        return [tuple(call.get(name) for name in names) for call in self.calls]


def test_every_member_marks_the_same_calls_and_only_those_who_wait_have_waits(start, backend, tmp_path):
    window = f"2:{3 + len(PARTS)}"
    ranks = [
        start(program(JOB), steps=window, env={"ME": str(r), "STORE": str(tmp_path / "store")}, **backend)
        for r in range(3)
    ]
    traces = [rank.wait().traces()[0] for rank in ranks]
    assert [rank.sent("note") for rank in ranks] == [[]] * 3
    parts = {name: [Part(trace, step) for trace in traces] for step, name in enumerate(PARTS, 3)}

    for name, members in parts.items():
        of_all = [[call for call in part.calls if call["ranks"] == "0-2"] for part in members]
        assert name == "pipeline" or of_all[0] == of_all[1] == of_all[2], name

    first, second, third = parts["calls"]
    assert first.field("op", "bytes") == [
        *[("allreduce", 8), ("allgather", 24), ("allgather", 24), ("reducescatter", 24), ("alltoall", 24)],
        *[("broadcast", 8), ("reduce", 8), ("gather", 24), ("scatter", 24), ("barrier", 0), ("allreduce", 4)],
        ("broadcast", 8),
    ]
    assert set(first.field("group", "ranks", "peer")) == {("0", "0-2", None)}
    assert second.calls[-2] == {"op": "send", "group": "1", "ranks": "1-2", "bytes": 8, "peer": 2}
    assert third.calls[-2] == {**second.calls[-2], "op": "recv", "peer": 1}
    # The late rank's all-reduce ended while it slept, and its receiver waited for the sleep.
    assert second.marks[-2].start - second.marks[-3].end > LATE_MS / 4
    assert third.waits[-1].end - third.waits[-1].start > LATE_MS / 2

    for name, late in (("ddp", 1), ("buffers", 0), ("functional", 1)):
        waited = [part.waited for part in parts[name]]
        assert waited.pop(late) + LATE_MS / 2 < min(waited), name
    for part in parts["ddp"]:
        assert len(part.calls) > 1 and sum(call["bytes"] for call in part.calls) == 4 * (4 * 8 + 8 + 8 + 1)
    for part in parts["functional"]:
        assert part.field("op", "bytes") == [("allreduce", 12), ("reducescatter", 12)]
        assert part.marks[-1].end <= part.waits[-1].end

    for part in parts["fsdp"]:
        assert [call["op"] for call in part.calls] == ["allgather", "reducescatter", "allgather"]
        assert len(part.waits) == 3
        assert part.phases == ["forward", "backward", "optimizer", "forward"]

    for rank, part in enumerate(parts["pipeline"]):
        neighbours = {rank - 1, rank + 1} & {0, 1, 2}
        expected = [
            (op, peer, 32) for op in ("recv", "send") for peer in sorted(neighbours) for _ in range(3)
        ]
        assert sorted(part.field("op", "peer", "bytes")) == expected
        assert sorted(part.phases) == ["backward"] * 3 + ["forward"] * 3
        assert len(part.waits) == len(part.calls)

    assert [(part.calls, part.waits) for part in parts["unmarked"]] == [([], [])] * 3
