"""What a dying process tells of its exception or exit."""

from pathlib import Path

import pytest

from tests.support.runs import source_line

STEP = "import os, sys, torchx_prof\ntorchx_prof.step()\n"
# A stand-in for torch.cuda, with the keys of `memory_stats_as_nested_dict`.
CUDA = """
import pathlib, types
sizes = {"allocated_bytes": (70, 75), "reserved_bytes": (78, 78)}
counts = {name: {"all": {"current": now << 30, "peak": peak << 30}} for name, (now, peak) in sizes.items()}
cuda = sys.modules["torch.cuda"] = types.SimpleNamespace(
    is_initialized=lambda: True,
    current_device=lambda: 1,
    memory_stats_as_nested_dict=lambda device: counts | {"num_alloc_retries": 2},
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=80 << 30),
    memory=types.SimpleNamespace(_dump_snapshot=lambda path: pathlib.Path(path).write_bytes(b"blocks")),
)
native = types.SimpleNamespace(_cuda_isHistoryEnabled=lambda: %s)
sys.modules["torch"] = types.SimpleNamespace(cuda=cuda, _C=native)
class OutOfMemoryError(RuntimeError): pass
raise OutOfMemoryError("CUDA out of memory. Tried to allocate 4.00 GiB. GPU 1 has a total capacity of 80 GiB")
"""


@pytest.mark.parametrize(
    ("source", "code", "exception", "step"),
    [
        ("import no_such_module  # here", 1, "ModuleNotFoundError", None),
        (STEP + "1 / 0  # here", 1, "ZeroDivisionError", 1),
        (STEP + "try:\n    {}[0]  # here\nexcept KeyError:\n    sys.exit(1)", 1, "KeyError", 1),
        (STEP + "sys.exit(3)  # here", 3, None, 1),
        (STEP + "os._exit(4)  # here", 4, None, 1),
    ],
)
def test_each_way_to_fail_gives_its_line(start, source, code, exception, step):
    rank = start(source, backend="none", steps="none").wait(code)
    (crash,) = rank.sent("crashed", "crash")
    line = source_line(rank.folder / "train.py", "# here", "<module>")
    assert (crash.exception, crash.source, crash.step, crash.follows_peer) == (exception, line, step, False)


def test_launchers_name_the_child_that_a_signal_killed(start):
    source = """
        import os, time, torch
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
        from torchx_prof.agent.crashes import of_exception

        failures = {4: ProcessFailure(0, 70, -15, "none"), 5: ProcessFailure(1, 71, -9, "none")}
        crash = of_exception(ChildFailedError("train", failures), "")
        assert (crash.rank, crash.pid, crash.signal) == (5, 71, "SIGKILL")

        def worker(rank):
            if rank == 1:
                open("pid", "w").write(str(os.getpid()))
                os.kill(os.getpid(), 9)
            time.sleep(1000)

        torch.multiprocessing.start_processes(worker, nprocs=2, start_method="fork")
    """
    rank = start(source, backend="none", steps="none").wait(1)
    (crash,) = rank.sent("crashed", "crash")
    assert (crash.signal, crash.pid) == ("SIGKILL", int((rank.folder / "pid").read_text()))


@pytest.mark.parametrize("ending", ["", "sys.exit()", "sys.exit(0)", "os._exit(0)"])
def test_a_good_end_tells_of_no_crash(start, ending):
    source = f"{STEP}import pickle\nassert pickle.loads(pickle.dumps(sys.exit)) is sys.exit\n{ending}"
    assert start(source, backend="none", steps="none").wait().sent("crashed") == []


@pytest.mark.parametrize("recording", [True, False])
def test_out_of_memory_keeps_the_allocators_figures_and_a_snapshot_that_was_being_recorded(start, recording):
    (crash,) = start(STEP + CUDA % recording, backend="none", steps="none").wait(1).sent("crashed", "crash")
    figures, snapshot = crash.allocator, crash.allocator.snapshot
    assert (figures.device, figures.allocated_bytes, figures.peak_allocated_bytes) == (1, 70 << 30, 75 << 30)
    assert (figures.reserved_bytes, figures.total_bytes, figures.retries) == (78 << 30, 80 << 30, 2)
    assert (snapshot and Path(snapshot).read_bytes()) == (b"blocks" if recording else None)
