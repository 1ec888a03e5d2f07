"""The phase marks, in real training loops."""

import collections
import json

import pytest

from tests.agent.harness import Rank, need, program, read_kineto
from torchx_prof.notation import PHASE_MARK, SOURCE_MARK
from torchx_prof.workers import counting

pytestmark = pytest.mark.slow


def phases_by_range(trace, step):
    """For each of the program's `part` ranges, the phases that begin in it, without `gc` and repeats."""
    found = {}
    for part in trace.in_steps(r"part .*"):
        start, end = (float(time / trace.ticks_per_ms) for time in (part.start, part.end))
        names = [m.name for m in trace.marked(PHASE_MARK, step) if start <= m.start < end and m.name != "gc"]
        if names:
            found[part.name[5:]] = [name for i, name in enumerate(names) if names[i - 1 : i] != [name]]
    return found


def milliseconds(marks):
    totals = collections.Counter()
    for mark in marks:
        totals[mark.name] += mark.end - mark.start
    return totals


PLAIN_LOOP = """
    import copy, ctypes, functools, gc, inspect, json, pickle, threading
    import nvtx
    import safetensors.torch
    from torch import save as save_early
    from torch.distributed.checkpoint import async_save, save as save_shards
    from torch.utils.checkpoint import checkpoint
    from torchdata import nodes
    from torchdata.stateful_dataloader import StatefulDataLoader

    # An older torch lacks this, and saves through the group of one.
    alone = {"no_dist": True} if "no_dist" in inspect.signature(async_save).parameters else {}

    def part(name):
        return torchx_prof.range(f"part {name}")

    class Slow(torch.utils.data.Dataset):
        transform = torch.nn.Identity()

        def __len__(self):
            return 99

        def __getitem__(self, index):
            time.sleep(0.12)  # LOADING
            return self.transform(torch.full((4,), index / 9))

    def leave_during_a_collection():
        class Garbage:
            __del__ = staticmethod(functools.partial(ctypes.CDLL(None)["raise"], int(signal.SIGUSR1)))

        signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
        try:
            garbage = Garbage()
            garbage.cycle, garbage = garbage, None
            gc.collect(1)
            time.sleep(20)
        except SystemExit:
            return
        raise AssertionError("the handler's exit was lost")

    def extras(net):
        with part("workers"):
            assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1))) == 2
        with part("stateful"):
            next(iter(StatefulDataLoader(range(2))))
        with part("nodes"):
            next(iter(nodes.Loader(nodes.IterableWrapper(range(2)))))
        with part("save"):
            save_early(net, "whole.pt")
        with part("safetensors"):
            safetensors.torch.save_file(net.state_dict(), "net.safetensors")
        with part("shards"):
            save_shards(net.state_dict(), checkpoint_id="shards", **alone)
        with part("async"):
            async_save(net.state_dict(), checkpoint_id="later", **alone).result()
        with part("grad"):
            torch.autograd.grad(net[0].weight.sum(), net[0].weight)
        with part("other thread"):
            thread = threading.Thread(target=net, args=(torch.ones(4),))
            thread.start()
            thread.join()
        with part("error"):
            try:
                net(torch.ones(5))
            except RuntimeError:
                pass
        assert pickle.loads(pickle.dumps(torch.save)) is save_early
        leave_during_a_collection()
        lengths, began = {}, time.perf_counter()
        gc.collect()  # COLLECTING
        lengths["COLLECTING"], began = time.perf_counter() - began, time.perf_counter()
        sum(range(2 * 10**7))  # SUMMING
        lengths["SUMMING"], began = time.perf_counter() - began, time.perf_counter()
        time.sleep(0.2)  # SLEEPING
        lengths["SLEEPING"] = time.perf_counter() - began
        json.dump(lengths, open("lengths.json", "w"))

    def run(net):
        optimizer, losses = torch.optim.AdamW(net.parameters()), []
        # The step log's wrappers are in place from here on, and the window's are not yet.
        before.append(hooks())
        batches = iter(torch.utils.data.DataLoader(Slow()))
        for i in range(4):
            with part("loop"):
                batch = next(batches)
                with nvtx.annotate("outer"), torch.profiler.record_function("outer"):
                    loss = checkpoint(net, batch, use_reentrant=False).square().mean()
                    with nvtx.annotate("inner"), torch.profiler.record_function("inner"):
                        loss.backward()
            if i == 2 and net is model:
                extras(net)
            losses.append(loss.item())
            optimizer.step()
        return losses

    def hooks():
        kernels = torch._C._dispatch_dump("c10d::allreduce_")
        patched = (torch.nn.Module, torch.autograd.Variable, torch.utils.data.DataLoader, torch.serialization)
        return [dict(vars(owner)) for owner in patched], async_save, list(gc.callbacks), kernels

    join_process_group()
    twin, before = copy.deepcopy(model), []
    assert run(model) == run(twin)
    assert hooks() == before[0]
"""


def test_a_plain_loop_has_its_phases_and_lines_and_is_left_as_it_was(start, backend, short_tmpdir):
    need("torchdata")
    source = program(PLAIN_LOOP)
    rank = start(source, steps="1:3", env=short_tmpdir, log_averages=True, **backend).wait()
    assert rank.sent("note") == []
    (trace,) = rank.traces()

    plain = [mark for mark in trace.marked(PHASE_MARK, 1) if mark.name != "gc"]
    assert [mark.name for mark in plain] == ["data", "forward", "backward", "optimizer"]
    assert milliseconds(plain)["data"] >= 120
    assert phases_by_range(trace, 2) == {
        "loop": ["data", "forward", "backward"],
        **{name: ["data"] for name in ("workers", "stateful", "nodes")},
        **{name: ["checkpoint"] for name in ("save", "safetensors", "shards", "async")},
        "grad": ["backward"],
        "error": ["forward"],
    }

    outer, inner = trace.in_steps("outer"), trace.in_steps("inner")
    assert len(outer) == 2
    assert all(a.start < b.start < b.end <= a.end for a, b in zip(outer, inner, strict=True))
    # Both clocks agree: the program's range is around the very call that the phase marks.
    assert inner[0].start <= plain[2].start * trace.ticks_per_ms
    assert plain[2].end * trace.ticks_per_ms <= inner[0].end

    def line(tag, function):
        number = next(n for n, text in enumerate(source.splitlines(), 1) if text.endswith(f"# {tag}"))
        return f"train.py:{number} in {function}"

    assert line("LOADING", "__getitem__") in milliseconds(trace.marked(SOURCE_MARK, 1))
    sampled = milliseconds(trace.lines(2))
    lengths = json.loads((rank.folder / "lengths.json").read_text())
    for tag, seconds in lengths.items():
        assert sampled[line(tag, "extras")] == pytest.approx(seconds * 1000, rel=0.5), tag
    collecting = milliseconds(trace.marked(PHASE_MARK, 2))["gc"]
    assert collecting > lengths["COLLECTING"] * 1000 / 2

    if not rank.nsys:
        (path,) = rank.files("trace")
        events = [event for event in read_kineto(path)["traceEvents"] if event.get("cat", "Trace") != "Trace"]
        assert counting.count_kineto(path).events == len(events) - len(trace.own + trace.peaks)
        assert {mark.pid for mark in trace.own} == set(rank.sent("loaded", "pid"))
        assert not {mark.thread for mark in trace.own} & {other.thread for other in trace.ranges}
        assert trace.crossing(trace.own) == []
        assert "top operators" in rank.log and "torchx_prof:" not in rank.log


COMPILED = program("""
    import copy, json
    from torch._dynamo.utils import counters

    def fresh():
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = copy.deepcopy(model)
                # Dynamo traces a module with a hook through `__call__`, and guards on more.
                self.layers[0].register_forward_hook(lambda module, inputs, output: output * 2)

            def forward(self, x):
                return self.layers(x).square().mean()

        # Dynamo's cache is by code.
        Net.forward.__code__ = Net.forward.__code__.replace(co_name=f"forward{len(loops)}")
        net = Net()
        net.register_forward_pre_hook(lambda module, inputs: None)
        return net, torch.optim.SGD(net.parameters(), lr=0.01)

    def loop(prepare):
        net, optimizer = fresh()
        run = prepare(net)

        def step(x):
            loss = run(x)
            loss.backward()
            optimizer.step()
            return loss

        return step

    def whole_step():
        net, optimizer = fresh()
        batches = iter(torch.utils.data.DataLoader(torch.randn(9, 4)))

        @torch.compile(backend="aot_eager")
        def step(x):
            loss = net(x + next(batches))
            loss.backward()
            optimizer.step()
            return loss

        return step

    loops = {}
    options = {"backend": "aot_eager", "fullgraph": True}
    loops["before"] = loop(lambda net: torch.compile(net, **options))
    loops["in place"] = loop(lambda net: net.compile(**options) or net)
    loops["whole"] = whole_step()
    history = []
    torchx_prof.step()
    for i in range(1, 7):
        if i == 3:
            loops["inside"] = loop(lambda net: torch.compile(net, **options))
            loops["function"] = loop(lambda net: torch.compile(lambda x: net(x), **options))
        for name, step in loops.items():
            with torchx_prof.range(f"part {name}"):
                loss = step(torch.randn(3, 4))
            compiled = counters["frames"]["total"], counters["stats"]["unique_graphs"]
            history.append([loss.item(), *compiled, sum(counters["graph_break"].values())])
        torchx_prof.step()
    json.dump(history, open("history.json", "w"))
""")


@pytest.fixture(scope="module")
def compiled_without_agent(tmp_path_factory):
    rank = Rank(tmp_path_factory.mktemp("bare") / "rank", COMPILED, agent=False)
    try:
        return json.loads((rank.wait().folder / "history.json").read_text())
    finally:
        rank.clean_up()


def test_compiled_code_is_compiled_as_often_and_gives_the_same_losses(start, backend, compiled_without_agent):
    rank = start(COMPILED, steps="3:5", **backend).wait()
    assert json.loads((rank.folder / "history.json").read_text()) == compiled_without_agent
    assert rank.sent("note") == []
    (trace,) = rank.traces()
    first, second = phases_by_range(trace, 3), phases_by_range(trace, 4)
    assert {name for name, phases in first.items() if "compile" in phases} == {"inside", "function"}
    for name in ("before", "in place", "inside"):
        assert second[name] == ["forward", "backward", "optimizer"], name
    assert second["whole"] == ["data", "forward", "backward", "optimizer"]
    assert second["function"] == ["forward", "backward", "optimizer"]


def test_the_hugging_face_trainer_and_lightning(start, backend):
    need("transformers")
    need("lightning")
    source = program("""
        import copy
        import lightning, transformers

        def hugging_face():
            transformers.set_seed(0)
            config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, n_positions=8, vocab_size=16)
            arguments = transformers.TrainingArguments(
                "out", max_steps=3, per_device_train_batch_size=2, gradient_checkpointing=True, use_cpu=True,
                save_steps=2, logging_steps=1, report_to=[], disable_tqdm=True,
            )
            data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (24, 8))]
            net = transformers.GPT2LMHeadModel(config)
            trainer = transformers.Trainer(net, arguments, train_dataset=data)
            losses, compute = [], trainer.compute_loss
            trainer.compute_loss = lambda *a, **k: losses.append(compute(*a, **k)) or losses[-1]
            trainer.train()
            return [loss.item() for loss in losses]

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.losses = copy.deepcopy(model), []

            def training_step(self, batch, index):
                with torchx_prof.range("own work"):
                    time.sleep(0.001)
                loss = self.net(batch).square().mean()
                self.losses.append(loss.item())
                return loss

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        def with_lightning():
            torch.manual_seed(0)
            saving = lightning.pytorch.callbacks.ModelCheckpoint("saved", every_n_train_steps=2)
            quiet = {"logger": False, "enable_progress_bar": False}
            trainer = lightning.Trainer(max_steps=3, callbacks=[saving], **quiet)
            trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.randn(60, 4), batch_size=3))
            return module.losses

        outside = hugging_face(), with_lightning()
        assert (hugging_face(), with_lightning()) == outside and list(map(len, outside)) == [3, 3]
    """)
    rank = start(source, steps="6:12", **backend).wait()
    assert rank.sent("note") == []
    (trace,) = rank.traces()

    def phases(step):
        return [mark.name for mark in trace.marked(PHASE_MARK, step) if mark.name != "gc"]

    assert phases(7) == ["data", "forward", "backward", "optimizer"]
    assert phases(8) == ["checkpoint", *phases(7)]
    assert phases(10) == ["data", "optimizer", "forward", "backward", "optimizer"]
    assert phases(11) == ["checkpoint", *phases(10)]
    # Lightning calls `training_step` from inside the optimizer, and that is not the optimizer's time.
    own_work = float(trace.in_steps("own work")[1].start / trace.ticks_per_ms)
    assert not [m for m in trace.marked(PHASE_MARK, 10) if m.start <= own_work <= m.end and m.name != "gc"]
