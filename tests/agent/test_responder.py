"""Evidence from real processes, and that taking it leaves them as they were."""

import os
import signal
import sys

import pytest

from tests.needs import ROOT, unavailable
from tests.support.runs import source_line
from torchx_prof.analysis.hang.diagnose import diagnose
from torchx_prof.host import processes
from torchx_prof.node.hang.examination import examine
from torchx_prof.node.hang.orders import ExaminationOrder

PRELUDE = """
import ctypes, faulthandler, os, signal, sys, threading, time
os.mkfifo("release")

def größe(library=ctypes.PyDLL):
    secret, fifo = "hunter2", os.open("release", os.O_RDWR)
    os.symlink(str(os.getpid()), "blocked")
    # A signal ends a poll early, whatever its handler asks for.
    assert library(None).poll((ctypes.c_int * 2)(fifo, 1), 1, -1) == 1
"""


def look_at(rank, path=""):
    env = {"CUDA_VISIBLE_DEVICES": "", "PATH": str(path)}
    return examine(ExaminationOrder(1, 0, 9000, None, True, program=rank.process.pid, env=env))


def wait_until_blocked(rank):
    rank.wait_until((link := rank.folder / "blocked").is_symlink)
    rank.wait_until(lambda: processes.state_and_cpu_s(int(os.readlink(link)))[0] in "ST")


def examined(rank, path=""):
    wait_until_blocked(rank)
    (evidence,) = look_at(rank, path)
    return evidence


def released(rank):
    (rank.folder / "release").write_bytes(b".")
    return rank.wait()


def blocked_line(rank):
    return source_line(rank.folder / "train.py", ".poll(", "größe")


@pytest.mark.parametrize(("library", "state"), [("CDLL", "running"), ("PyDLL", "gil")])
def test_every_thread_is_seen_and_the_programs_call_and_faulthandler_are_untouched(start, library, state):
    source = f"""{PRELUDE}
def upload():
    time.sleep(1000)

threading.Thread(target=upload, name="uploader", daemon=True).start()
faulthandler.enable()
faulthandler.register(signal.SIGUSR1)
faulthandler.dump_traceback_later(1000)
while "upload" not in repr(sys._current_frames()):
    time.sleep(0.01)
größe(ctypes.{library})
assert faulthandler.is_enabled() and threading.active_count() == 2
assert threading.current_thread() is threading.main_thread()
os.kill(os.getpid(), signal.SIGUSR1)
"""
    evidence = examined(rank := start(source))
    assert (evidence.state, evidence.source, evidence.busy) == (state, blocked_line(rank), False)
    (thread,) = evidence.threads
    assert thread.stack[-1].endswith(" in upload") and "hunter2" not in repr(evidence)
    assert rank.log == "" and released(rank).log.count("Current thread") == 1


def test_a_program_that_handles_every_signal_gets_none(start):
    source = f"""{PRELUDE}
for number in signal.valid_signals() - {{signal.SIGKILL, signal.SIGSTOP}}:
    signal.signal(number, lambda *_: os._exit(3))
größe()
"""
    rank = start(source)
    assert examined(rank).state == "unseen"
    released(rank)


@pytest.mark.parametrize(("library", "state"), [("CDLL", "running"), ("PyDLL", "unseen")])
def test_a_file_that_has_taken_our_descriptors_number_is_left_alone(start, library, state):
    source = f"""{PRELUDE}
os.closerange(3, 100)
files = [open("own", "ab", buffering=0) for _ in range(9)]
files[0].write(b"mine")
größe(ctypes.{library})
"""
    rank = start(source)
    assert examined(rank).state == state
    assert (released(rank).folder / "own").read_bytes() == b"mine"


def test_a_stopped_process_stays_stopped_and_goes_on_unharmed(start):
    rank = start(f"{PRELUDE}\ngröße(ctypes.CDLL)")
    wait_until_blocked(rank)
    rank.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, rank.process.pid, os.WSTOPPED)
    assert [examined(rank).state, examined(rank).state] == ["stopped"] * 2
    rank.process.send_signal(signal.SIGCONT)
    released(rank)


def test_py_spy_adds_native_frames_and_the_line_of_a_stopped_process(start):
    if not (ROOT / ".tools/py-spy/bin/py-spy").exists():
        unavailable("py-spy", "make tools")
    rank, folder = start(f"{PRELUDE}\ngröße()"), ROOT / ".tools/py-spy/bin"
    assert "poll" in examined(rank, folder).native[-1]
    rank.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, rank.process.pid, os.WSTOPPED)
    stopped = examined(rank, folder)
    assert (stopped.state, stopped.source) == ("stopped", blocked_line(rank))
    rank.process.send_signal(signal.SIGCONT)
    released(rank)


def test_the_python_under_a_shell_is_the_rank_and_its_forked_worker_a_helper(start):
    source = f"""{PRELUDE}
import multiprocessing
worker = multiprocessing.get_context("fork").Process(target=größe, args=(ctypes.CDLL,))
worker.start()
worker.join()
"""
    rank = start(source, command=["sh", "-c", f"{sys.executable} train.py; true"])
    joining = source_line(rank.folder / "train.py", "join()", "<module>")
    rank.wait_until(lambda: examined(rank).source == joining)
    (helper,) = (evidence := examined(rank)).helpers
    assert (helper.source, helper.loads) == (
        blocked_line(rank),
        False,
    ) and evidence.source not in helper.stack
    released(rank)


def test_the_children_of_spawn_are_ranks_before_they_join_a_group(start):
    source = """
        import os, time, torch

        def worker(rank):
            open(f"started{rank}", "w").close()
            if rank == 1:
                time.sleep(1000)  # asleep
            store = f"file://{os.getcwd()}/store"
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=3)

        torch.multiprocessing.start_processes(worker, nprocs=3, start_method="fork")
    """
    rank = start(source, backend="none", steps="none")
    rank.wait_until(lambda: len(list(rank.folder.glob("started*"))) == 3)
    rank.wait_until(lambda: [each.may_wait for each in look_at(rank)] == [True, False, True])
    hang = diagnose(look_at(rank))
    assert (hang.ranks, hang.source) == ([1], source_line(rank.folder / "train.py", "# asleep", "worker"))


def test_an_unwatched_program_has_no_thread_of_ours(start):
    start("import os; assert len(os.listdir('/proc/self/task')) == 1", watch=False).wait()
