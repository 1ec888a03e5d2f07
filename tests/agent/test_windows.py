"""Which steps a window holds, under both backends."""

import pytest

from tests.agent.harness import exactly, program
from torchx_prof import protocol


def test_several_windows_hold_their_steps_and_no_others(start, backend):
    rank = start(program("train(12)"), steps="0:2,2:3,4:6,9:10", **backend).wait()
    windows = [(0, 1), (2,), (4, 5), (9,)]
    assert [trace.work for trace in rank.traces()] == [exactly(*steps) for steps in windows]
    assert [len(trace.named(r"work \d+")) for trace in rank.traces()] == [2, 1, 2, 1]
    assert rank.sent("closed", "steps") == [[0, 2], [2, 3], [4, 6], [9, 10]]
    assert rank.sent("closed", "cut") == [None] * 4
    assert rank.sent("step", "step") == [0, 1, 2, 4, 5, 9]
    assert rank.sent("exit", "steps") == [12]
    assert rank.sent("note") == []


def test_all_holds_every_step(start, backend):
    rank = start(program("train(3)"), steps="all", **backend).wait()
    assert [trace.work for trace in rank.traces()] == [exactly(0, 1, 2)]
    assert rank.sent("closed", "cut") == [None]


def test_program_that_ends_inside_the_window_keeps_its_finished_steps(start, backend):
    rank = start(program("train(4)"), steps="2:9,20:21", **backend).wait()
    assert [trace.work for trace in rank.traces()] == [exactly(2, 3)]
    assert rank.sent("closed", "cut") == ["the program ended"]


def test_program_that_ends_in_the_warm_up_leaves_no_trace(start):
    rank = start(program("train(4)"), steps="5:6").wait()
    assert rank.sent("opened") == rank.sent("file") == []
    assert rank.sent("exit", "steps") == [4]


@pytest.mark.parametrize("version", ["nsys", "old_nsys"])
def test_programs_own_nvtx_is_recorded_beside_ours(start, request, version):
    source = program("""
        import nvtx
        nvtx.mark("attached before the window")

        def before(i):
            with nvtx.annotate("theirs"):
                pass

        train(8, before)
    """)
    rank = start(source, nsys=request.getfixturevalue(version), steps="2:4,6:7").wait()
    first, second = rank.traces()
    assert (first.work, second.work) == (exactly(2, 3), exactly(6))
    # Whether the package works under an old nsys depends on its version.
    assert version == "old_nsys" or len(first.in_steps("theirs")) == 2


def test_step_counts_a_program_without_an_optimizer(start, backend):
    source = """
        import torch
        import torchx_prof

        @torchx_prof.range("decorated")
        def infer(i):
            with torchx_prof.range(f"work {i}"):
                torch.ones(2).sum()

        for i in range(6):
            infer(i)
            torchx_prof.step()
    """
    rank = start(source, steps="0:1,3:5", **backend).wait()
    assert [trace.work for trace in rank.traces()] == [exactly(0), exactly(3, 4)]
    assert len(rank.traces()[1].named("decorated")) == 2


@pytest.mark.parametrize("updates", [1, 3])
def test_step_takes_over_from_the_optimizer(start, updates):
    source = program(f"""
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for i in range(8):
            work(i)
            for _ in range({updates}):
                optimizer.step()
            torchx_prof.step()
    """)
    rank = start(source, steps="4:6").wait()
    assert rank.traces()[0].work == exactly(4, 5)
    assert rank.sent("exit", "steps") == [8]


def test_step_and_range_do_nothing_outside_a_profiled_job(start):
    source = """
        import sys
        import torchx_prof

        with torchx_prof.range("a"):
            torchx_prof.step()
        print(torchx_prof.range("b")(lambda x: x + 1)(1), "torch" in sys.modules)
    """
    assert start(source, agent=False).wait().log == "2 False\n"


def test_training_on_another_thread_is_profiled(start, backend):
    source = program("""
        import threading
        thread = threading.Thread(target=train, args=(5,))
        thread.start()
        thread.join()
    """)
    assert start(source, steps="2:4", **backend).wait().traces()[0].work == exactly(2, 3)


def test_range_around_the_optimizer_is_kept_in_every_step(start, backend):
    source = program("""
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for i in range(7):
            with torchx_prof.range("update"):
                optimizer.step()
    """)
    assert len(start(source, steps="2:5", **backend).wait().traces()[0].named("update")) == 3


def test_a_window_that_is_added_while_the_program_runs(start):
    source = program("""
        def before(i):
            if i == 4:
                wait_for("go")
                # The agent looks for new windows once a second.
                time.sleep(1)

        train(12, before)
    """)
    rank = start(source, steps="2:4,10:11")
    rank.wait_until(lambda: rank.sent("closed"))
    rank.link.send(protocol.AddWindow(2, 7, 9))
    (rank.folder / "go").touch()
    assert [trace.work for trace in rank.wait().traces()] == [exactly(2, 3), exactly(7, 8), exactly(10)]
    assert rank.sent("closed", "window") == [0, 2, 1]
