"""The step clock against the ways in which programs call their optimizers."""

import json

import pytest

from tests.agent.harness import exactly, program

LOOPS = {
    "two optimizers and a scheduler": """
        first = torch.optim.SGD(model[0].parameters(), lr=0.01)
        second = torch.optim.Adam(model[2].parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(first, 2)
        for i in range(7):
            first.step()
            work(i)
            second.step()
            scheduler.step()
    """,
    "nested optimizers": """
        class Container(torch.optim.Optimizer):
            def __init__(self, parts):
                self.parts = parts
                super().__init__(model.parameters(), {})

            def step(self):
                for part in self.parts:
                    part.step()

        class Child(torch.optim.SGD):
            def step(self):
                super().step()

        optimizer = Container([Child(model[0].parameters()), torch.optim.Adam(model[2].parameters())])
        for i in range(7):
            work(i)
            optimizer.step()
    """,
    "a scaler that overflows": """
        plain = torch.optim.SGD(model[0].parameters(), lr=0.01)
        scaled = torch.optim.SGD(model[2].parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu")
        for i in range(7):
            model.zero_grad()
            plain.step()
            with torchx_prof.range(f"work {i}"):
                loss = model(torch.randn(3, 4)).sum() * (float("inf") if i in (1, 4) else 1e-6)
                scaler.scale(loss).backward()
            scaler.step(scaled)
            scaler.update()
        assert scaler.get_scale() == 2**14
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_each_iteration_is_one_step(start, backend, loop):
    rank = start(program(LOOPS[loop]), steps="3:6", **backend).wait()
    assert rank.traces()[0].work == exactly(3, 4, 5)
    assert rank.sent("exit", "steps") == [7]
    assert "Warning" not in rank.log


def test_eight_microbatches_cost_one_decision_and_idle_steps_none(start, backend):
    source = program("""
        import collections, json
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        home = os.path.dirname(torchx_prof.__file__)
        in_microbatches, decisions, hooks = collections.Counter(), collections.Counter(), {}

        def count(frame, event, _):
            if event == "call" and frame.f_code.co_filename.startswith(home):
                in_microbatches[i] += accumulating
                decisions[i] += frame.f_code.co_name == "decide"

        sys.setprofile(count)
        for i in range(12):
            accumulating = True
            for _ in range(8):
                model(torch.randn(3, 4)).sum().backward()
            hooks[i] = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())
            accumulating = False
            if i == 8:
                # nsys stops on another thread, which is looked at after every step until it has.
                while torchx_prof.agent.startup.process.agent.recorder.backend.closing:
                    time.sleep(0.01)
            optimizer.step()
        sys.setprofile(None)
        counts = [[found[i] for i in range(12)] for found in (in_microbatches, decisions, hooks)]
        json.dump(counts, open("counts.json", "w"))
    """)
    rank = start(source, steps="5:8", layers="^[02]$", **backend).wait()
    in_microbatches, decisions, hooks = json.loads((rank.folder / "counts.json").read_text())
    assert [i for i in range(12) if in_microbatches[i]] == [i for i in range(12) if hooks[i]] == [5, 6, 7]
    # Step i's update decides for step i + 1: the warm-up, the window's steps, its end, and nsys's stop.
    stopped = 1 if backend else 0
    assert decisions == [0, 0, 0, 1, 1, 1, 1, 1, stopped, 0, 0, 0]
    (trace,) = rank.traces()
    assert trace.steps == [5, 6, 7]
    assert len(trace.named("forward 0")) == len(trace.named("backward 2")) == 3 * 8


COMPILED = """
    from torch._dynamo.utils import counters
    optimizer = torch.optim.Adam(model.parameters())

    def loss_of(x):
        with torchx_prof.range("inside compiled code"):
            return model(x).square().mean()

    whole = torch.compile(loss_of, backend="eager", fullgraph=True)
    head = torch.compile(torch.nn.Sequential(torch.nn.Linear(4, 4)), backend="eager", fullgraph=True)

    @torch.compile(backend="eager")
    def update(x):
        whole(x).backward()
        optimizer.step()

    for i in range(7):
        with torchx_prof.range(f"work {i}"):
            x = head(torch.randn(3, 4)).detach()
        update(x)
    breaks = sum(counters["graph_break"].values())
    print("compiled:", counters["stats"]["unique_graphs"], counters["stats"]["calls_captured"], breaks)
"""


def test_compile_gets_no_further_graph_or_break(start, nsys):
    def compiled(rank):
        return next(line for line in rank.log.splitlines() if line.startswith("compiled:"))

    bare = compiled(start(program(COMPILED), agent=False).wait())
    assert int(bare.split()[1]) >= 3
    for backend in ({"nsys": nsys}, {}):
        rank = start(program(COMPILED), steps="3:6", layers="0", tensor_stats=["max"], **backend).wait()
        assert rank.traces()[0].work == exactly(3, 4, 5)
        assert compiled(rank) == bare
        assert "matches compiled modules" in rank.sent("note", "text")[0]


def test_nothing_starts_or_waits_during_graph_capture(start, backend):
    """Without a GPU, torch.cuda's answers are stand-ins."""
    source = program("""
        from torchx_prof.agent import gpu
        capturing = False
        gpu.in_use = lambda: True
        torch.cuda.is_current_stream_capturing = lambda: capturing
        torch.cuda.synchronize = lambda: print("synchronised", "in capture" if capturing else "outside")

        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        capturing = True
        for _ in range(5):
            optimizer.step()
            torchx_prof.step()
        capturing = False
        for i in range(5):
            work(i)
            torchx_prof.step()
    """)
    rank = start(source, steps="2:4", **backend).wait()
    assert rank.traces()[0].work == exactly(2, 3)
    assert "in capture" not in rank.log
    assert rank.log.count("call torchx_prof.step() after each replay") == 1


def test_a_rank_that_never_sets_its_device_waits_only_on_its_own(start, backend):
    """As with `model.to(rank)`. Without a GPU, torch.cuda's answers are stand-ins."""
    source = program("""
        import torch._dynamo  # Imported after the stand-ins, it would take this for a CUDA build.
        from torchx_prof.agent import gpu
        current = 0

        def exchange(index):
            global current
            before, current = current, index
            return before

        gpu.in_use = lambda: True
        torch._C._cuda_getDeviceCount = lambda: 4
        torch._C._cuda_hasPrimaryContext = lambda index: index == 2
        torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = exchange
        torch.cuda.current_device = lambda: current
        torch.cuda.is_current_stream_capturing = lambda: False
        torch.cuda.synchronize = lambda: print("waits on GPU", current)
        # On a GPU, torch.profiler waits as it stops.
        stop = torch.profiler.profile.stop_trace
        torch.profiler.profile.stop_trace = lambda self: (torch.cuda.synchronize(), stop(self))

        train(6)
        assert current == 0
    """)
    rank = start(source, steps="2:4", **backend).wait()
    assert rank.traces()[0].work == exactly(2, 3)
    assert rank.log.count("waits on GPU 2") == rank.log.count("waits on GPU") > 0


def test_optimizer_inside_the_backward_pass_costs_only_the_torch_window(start):
    source = program("""
        optimizers = {p: torch.optim.SGD([p], lr=0.01) for p in model.parameters()}
        for p in optimizers:
            p.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
        for i in range(6):
            work(i)
    """)
    rank = start(source, steps="2:4").wait()
    assert rank.sent("exit", "steps") == [6]
    assert "call torchx_prof.step() after it" in rank.sent("closed", "cut")[0]
