"""The step log of a real process. It is read from the agent's events."""

import gc
import sys

import pytest

from tests.agent.harness import exactly, program
from tests.support.runs import source_line
from torchx_prof.agent.watch import timers
from torchx_prof.agent.watch.waiting import StackReader
from torchx_prof.rundir import step_log
from torchx_prof.rundir.step_log import COUNT, FIRST, KIND, PROFILED, TIME, TIMED_PHASES


def log_of(rank):
    (log,) = step_log.join_batches(rank.sent("logged", "batch"))
    return log


def phases_of(log):
    rows = (step_log.padded(row) for row in log.rows)
    return {row[FIRST]: dict(zip(TIMED_PHASES, row[TIME + 1 :], strict=True)) for row in rows}


def line_of(rank, text, function):
    return source_line(rank.folder / "train.py", text, function)


def test_every_step_is_logged_with_its_phases_and_a_stall_with_its_line(start):
    source = program("""
        import gc, threading

        class Samples(torch.utils.data.IterableDataset):
            def __iter__(self):
                for index in range(99):
                    time.sleep(0.5 * (index == 12))  # a slow sample
                    yield 0

        class Slow:
            def __reduce__(self):
                time.sleep(0.1)
                return int, ()

        class Cycle:
            def __del__(self):
                time.sleep(0.1)

        def stall():
            time.sleep(1.5)  # the stall

        batches = iter(torch.utils.data.DataLoader(Samples()))
        compiled = torch.compile(lambda x: x + 1, backend="eager")

        def before(i):
            next(batches)
            time.sleep(0.02)
            if i == 14:
                torch.save(Slow(), "checkpoint")
            if i == 15:
                # The training thread loses nothing by this one.
                threading.Thread(target=torch.save, args=(Slow(), "other")).start()
            if i == 17:
                cycle = Cycle()
                cycle.self = cycle
                del cycle
                gc.collect()
            if i == 19:
                compiled(torch.ones(1))
            if i == 26:
                stall()
            if i == 28:
                model.eval()
                time.sleep(1.5)

        train(30, before)
    """)
    rank = start(source, steps="3:5").wait()
    log = log_of(rank)
    kinds = [(step, row[KIND]) for row in log.rows for step in range(row[FIRST], row[FIRST] + row[COUNT])]
    assert [step for step, _ in kinds] == list(range(30))
    assert [step for step, kind in kinds if kind == PROFILED] == [2, 3, 4, 5]
    # A sleep is never shorter than asked.
    phases = phases_of(log)
    assert phases[12]["data"] >= 500_000 and phases[17]["gc"] >= 100_000
    assert [step for step in phases if phases[step]["checkpoint"]] == [14]
    assert [step for step in phases if phases[step]["compile"]] == [19]
    assert all(row[TIME] >= 20_000 + max(row[TIME + 1 :], default=0) for row in log.rows)

    long = {step.step: step for step in log.long_steps}
    assert max(long[26].samples.working, key=long[26].samples.working.get) == line_of(
        rank, "the stall", "stall"
    )
    assert long[12].samples.phase_lines == {"data": line_of(rank, "a slow sample", "__iter__")}
    assert [step for step in long if long[step].evaluates] == [28]
    assert all(reading.rss >= reading.private > 50 * 2**20 for reading in log.readings) and log.readings


def test_the_steps_before_a_hang_are_sent_and_a_program_that_closes_all_descriptors_is_still_sampled(start):
    source = """
        import os, time, torchx_prof

        for step in range(40):
            if step == 10:
                os.closerange(3, 100)
                own = [open("own", "w+b", buffering=0) for _ in range(9)]
                own[0].write(b"the program's own bytes")
            time.sleep(1 if step == 30 else 0.005)
            torchx_prof.step()
        assert [file.tell() for file in own[1:]] == [0] * 8
        while not os.path.exists("go"):
            time.sleep(0.05)
    """
    rank = start(source, backend="none", steps="none")
    rank.wait_until(lambda: sum(map(step_log.step_count, rank.sent("logged", "batch"))) == 40)
    (rank.folder / "go").touch()
    long = {step.step: step for step in log_of(rank.wait()).long_steps}
    assert line_of(rank, "step == 30", "<module>") in long[30].samples.working


def test_a_signal_in_a_collection_raises_in_the_program(start):
    source = """
        import ctypes, functools, gc, os, signal, torchx_prof

        torchx_prof.step()
        # It leaves the signal pending as the collection ends, and runs no Python itself.
        send = ctypes.PyDLL(None).kill
        Cycle = type("Cycle", (), {"__del__": staticmethod(functools.partial(send, os.getpid(), 2))})
        cycle = Cycle()
        cycle.self = cycle
        del cycle
        try:
            gc.collect()
            gc.collect()
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert start(source, backend="none", steps="none").wait().log == "interrupted\n"


def test_the_collection_clock_runs_no_python_code():
    callback, starts, stops = timers._collection_clock()
    calls = []
    gc.callbacks.append(callback)
    sys.setprofile(
        lambda frame, event, _: calls.append(frame.f_code.co_filename) if event == "call" else None
    )
    try:
        gc.collect()
    finally:
        sys.setprofile(None)
        gc.callbacks.remove(callback)
    assert timers.__file__ not in calls and stops[0] > starts[0] > 0


def test_watch_false_leaves_the_process_as_it_was(start):
    source = program("""
        import gc
        before = list(gc.callbacks), dict(vars(torch.utils.data.DataLoader)), torch.nn.Module.eval
        train(8)
        assert before == (gc.callbacks, dict(vars(torch.utils.data.DataLoader)), torch.nn.Module.eval)
    """)
    rank = start(source, steps="2:4", watch=False).wait()
    assert rank.sent("logged") == [] and [trace.work for trace in rank.traces()] == [exactly(2, 3)]


@pytest.mark.parametrize(
    ("line", "module", "on_gpu", "waits"),
    [
        ("time.sleep(look())", "train", False, False),
        ("work.wait(look())", "train", False, True),
        ("comm.Allreduce(look())", "train", False, True),
        ("loss.item(look())", "train", False, False),
        ("loss.item(look())", "train", True, True),
        ("engine(look())", "torch.autograd.graph", False, True),
        ("engine(look())", "torch.distributed.distributed_c10d", False, True),
        ("lock.wait(look())", "threading", False, False),
    ],
)
def test_which_lines_may_wait_for_other_ranks(line, module, on_gpu, waits):
    class Anything:
        __call__ = staticmethod(lambda *_: None)

        def __getattr__(self, name):
            return self

    def look():
        found.append(StackReader().may_wait(sys._getframe(1), on_gpu))

    found, names = [], dict.fromkeys(["time", "work", "comm", "loss", "engine", "lock"], Anything())
    exec(f"work.barrier()\n{line}\nwork.barrier()", {**names, "look": look, "__name__": module})
    assert found == [waits]


def test_on_a_gpu_a_busy_native_call_is_no_evidence_and_the_allocator_is_read(start):
    source = """
        import hashlib, sys, time, types, torchx_prof

        sizes = {"allocated_bytes": 5, "reserved_bytes": 6}
        counts = {name: {"all": {"current": now, "peak": 9}} for name, now in sizes.items()}
        sys.modules["torch"] = types.SimpleNamespace(_C=None)
        # It has no `synchronize`, so a call of that would turn the log off.
        sys.modules["torch.cuda"] = types.SimpleNamespace(
            is_initialized=lambda: True, is_current_stream_capturing=lambda: False, current_device=lambda: 0,
            memory_stats_as_nested_dict=lambda device: counts,
            get_device_properties=lambda device: types.SimpleNamespace(total_memory=7),
        )
        for step in range(20):
            time.sleep(0.005)
            if step == 12:
                hashlib.pbkdf2_hmac("sha256", b"", b"", 2_000_000)  # spins
            if step == 17:
                time.sleep(1)  # sleeps
            torchx_prof.step()
    """
    rank = start(source, backend="none", steps="none").wait()
    log = log_of(rank)
    long = {step.step: step.samples for step in log.long_steps}
    spins, sleeps = (line_of(rank, text, "<module>") for text in ("# spins", "# sleeps"))
    assert long[12].waiting[spins] > long[12].working.get(spins, 0)
    assert sleeps in long[17].working and sleeps not in long[17].waiting
    assert log.gpu and {(r.gpu_allocated, r.gpu_reserved, r.gpu_total) for r in log.readings} == {(5, 6, 7)}
    assert rank.sent("note") == []
