"""Whatever ends the process, the window's finished steps are kept and the program's own ending stays."""

import signal

import pytest

from tests.agent.harness import exactly, program
from torchx_prof import protocol

# Steps 2 and 3 of the window finish; the program then waits in step 4.
PAUSE = """
def pause(i):
    if i == 4:
        open("paused", "w").close()
        wait_for("go")
"""


@pytest.fixture(autouse=True)
def pythons_own_shutdown(monkeypatch):
    """Its last garbage collections are part of what these tests are about."""
    monkeypatch.delenv("TESTS_SPARE_GC")


def start_paused(start, setup="", **options):
    rank = start(program(PAUSE, setup, "train(8, pause)"), steps="2:7", **options)
    rank.wait_until((rank.folder / "paused").exists)
    return rank


def assert_kept(rank, cause):
    assert [trace.work for trace in rank.traces()] == [exactly(2, 3)]
    assert rank.sent("closed", "steps") == [[2, 4]]
    assert rank.sent("closed", "cut") == [cause]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_signal_with_its_default_action_still_kills(start, backend, number):
    rank = start_paused(start, **backend)
    assert number in rank.sent("guard", "signals")[-1]
    rank.signal(number)
    rank.wait(code=128 + number if backend else -number)
    assert_kept(rank, number.name)


def test_ctrl_c_is_still_a_keyboard_interrupt(start, backend):
    rank = start_paused(start, "signal.signal(signal.SIGINT, signal.default_int_handler)", **backend)
    rank.signal(signal.SIGINT)
    # Python would die of the signal, but torch's own exit handlers can turn that into 1.
    assert rank.wait(code=None).process.returncode in (1, -signal.SIGINT, 128 + signal.SIGINT)
    assert_kept(rank, "an uncaught KeyboardInterrupt")


def test_programs_term_handler_runs_once_after_the_window_is_saved(start, backend):
    setup = """
        def checkpoint(number, frame):
            print("checkpoint, profiler on:", torch.autograd._profiler_enabled(), flush=True)
            os._exit(7)

        signal.signal(signal.SIGTERM, checkpoint)
    """
    rank = start_paused(start, setup, **backend)
    assert signal.SIGTERM not in rank.sent("guard", "signals")[-1]
    rank.signal(signal.SIGTERM)
    rank.wait(code=7)
    assert_kept(rank, "SIGTERM")
    assert rank.log.count("checkpoint, profiler on: False") == rank.log.count("checkpoint") == 1


def test_handlers_set_inside_the_window_chain_and_outlive_it(start):
    source = program("""
        def before(i):
            if i == 2:
                found = signal.getsignal(signal.SIGTERM)
                assert found == signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
                signal.signal(signal.SIGUSR1, lambda *_: print("usr1"))
                signal.signal(signal.SIGTERM, lambda *_: print("first"))
                first = signal.signal(signal.SIGTERM, lambda *args: (print("second"), first(*args)))
                os.kill(os.getpid(), signal.SIGUSR1)
            if i in (4, 6):
                os.kill(os.getpid(), signal.SIGTERM)

        original = signal.signal
        train(8, before)
        assert signal.signal is original and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    """)
    rank = start(source, steps="2:7").wait()
    assert_kept(rank, "SIGTERM")
    printed = [line for line in rank.log.splitlines() if line in ("usr1", "first", "second")]
    assert printed == ["usr1", "second", "first", "second", "first"]


def test_handler_set_from_c_is_left_in_place(start, backend):
    source = program("""
        import faulthandler
        faulthandler.register(signal.SIGTERM, all_threads=False)
        train(8, lambda i: i in (3, 6) and os.kill(os.getpid(), signal.SIGTERM))
    """)
    rank = start(source, steps="2:5", **backend).wait()
    assert rank.traces()[0].work == exactly(2, 3, 4)
    assert rank.log.count("most recent call first") == 2


@pytest.mark.parametrize(
    ("ending", "code", "cause"),
    [("1 / 0", 1, "an uncaught ZeroDivisionError"), ("os._exit(3)", 3, "the program exited with code 3")],
)
def test_exception_or_exit_inside_the_window(start, backend, ending, code, cause):
    rank = start(program(f"train(8, lambda i: i == 4 and {ending})"), steps="2:7", **backend).wait(code=code)
    assert_kept(rank, cause)


def test_a_stop_order_closes_the_window_at_the_next_step_and_opens_no_other(start, backend):
    source = program(PAUSE, "train(12, lambda i: pause(i + 1))")
    rank = start(source, steps="2:7,9:10", **backend)
    rank.wait_until((rank.folder / "paused").exists)
    rank.link.send(protocol.Stop("the time limit is near"))
    (rank.folder / "go").touch()
    rank.wait()
    assert_kept(rank, "the time limit is near")
    assert rank.sent("exit", "steps") == [12]


def test_after_exit_holds_every_rank_until_release(start, tmp_path, backend):
    source = program(f"""
        join_process_group(int(os.environ["RANK"]), 2, {str(tmp_path / "store")!r})
        model = torch.nn.parallel.DistributedDataParallel(model)
        try:
            train(100)
        finally:
            print("cleaned up")
            torch.distributed.destroy_process_group()
    """)
    options = {"steps": "2:4", "after": "exit", "world_size": 2}
    profiled = start(source, env={"RANK": "0"}, **options, **backend)
    counting = start(source, env={"RANK": "1"}, rank=1, backend="none", **options)
    for rank in (profiled, counting):
        rank.wait_until(lambda rank=rank: rank.sent("finished"))
    assert profiled.sent("closed") and not profiled.sent("exit") and not counting.sent("exit")
    for rank in (profiled, counting):
        rank.release_when_finished().wait(code=0)
        assert rank.sent("exit", "steps") == [4]
        assert "cleaned up" in rank.log
    assert profiled.traces()[0].work == exactly(2, 3)
    assert counting.sent("opened") == []


def test_after_exit_ends_a_program_that_swallows_it_even_with_no_supervisor_left(start):
    source = program("""
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        while True:
            try:
                optimizer.step()
            except BaseException:
                print("swallowed")
    """)
    rank = start(source, steps="2:4", after="exit", backend="none")
    rank.wait_until(lambda: rank.sent("finished"))
    rank.stop_listening()
    assert rank.wait(code=0).log.count("swallowed") == 1


@pytest.mark.parametrize("version", ["nsys", "old_nsys"])
@pytest.mark.parametrize(("ending", "code"), [("os.kill(os.getpid(), 15)", 143), ("os._exit(0)", 0)])
def test_all_keeps_its_steps_when_no_exit_handler_runs(start, request, version, ending, code):
    source = f"import os, torchx_prof\nfor _ in range(4): torchx_prof.step()\n{ending}"
    rank = start(source, steps="all", nsys=request.getfixturevalue(version)).wait(code=None)
    # nsys 2024.1 ends the mark of the unfinished step by itself.
    assert rank.traces()[0].steps in ([1, 2, 3], [1, 2, 3, 4])
    assert rank.sent("closed", "steps") == [[1, 4]]
    assert rank.process.returncode == code


def test_training_thread_that_ends_inside_a_torch_window(start):
    source = program("import threading; threading.Thread(target=train, args=(4,)).start()")
    assert_kept(start(source, steps="2:7").wait(), "the training thread ended")


def test_exit_while_another_thread_holds_the_torch_window_costs_only_the_trace(start):
    thread = "import threading; threading.Thread(target=train, args=(8, pause), daemon=True).start()"
    rank = start(program(PAUSE, thread, "wait_for('paused')"), steps="2:7").wait(code=0, fault=True)
    assert "only by the thread that started it" in rank.sent("fault", "text")[0]
