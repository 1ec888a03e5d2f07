"""The parts of the marks that need no torch: source lines, the sampler, Kineto's tracks and errors."""

import gc
import json
import os
import signal
import sys
import sysconfig
import threading
import time
import weakref
from unittest import mock

import pytest

from torchx_prof.agent import gpu
from torchx_prof.agent.backends import kineto_marks
from torchx_prof.agent.marks import samples
from torchx_prof.agent.marks.collectives import Collectives
from torchx_prof.agent.marks.marker import Marker
from torchx_prof.agent.marks.window_marks import WindowMarks
from torchx_prof.agent.source_lines import SourceLines
from torchx_prof.notation import COMM_MARK, PHASE_MARK, SOURCE_MARK

PACKAGES = "/env/lib/python3/site-packages"
TRAINER, TORCH = (f"{PACKAGES}/lib/trainer.py", "lib.trainer"), ("/src/torch/nn/module.py", "torch.nn.module")
STANDARD = (json.__file__, "json")


def describe(stack, function="work"):
    """`stack` holds a file and a module for each frame, the outermost first."""
    frame = None
    for path, module in stack:
        code = describe.__code__.replace(co_filename=path, co_name=function)
        frame = mock.Mock(f_code=code, f_globals={"__name__": module}, f_lineno=7, f_back=frame)
    return SourceLines().describe(frame)


@pytest.mark.parametrize(
    ("stack", "file"),
    [
        ([("{cwd}/train.py", "__main__"), TRAINER, ("{cwd}/net/model.py", "net"), TORCH], "net/model.py"),
        ([("/elsewhere/train.py", "__main__"), TRAINER, STANDARD], "train.py"),
        ([("{cwd}/train.py", "__main__"), ("<eval_with_key>.3", "None")], "train.py"),
        ([("{cwd}/train.py", "__main__"), ("/home/torchx_prof/api.py", "torchx_prof.api")], "train.py"),
        ([("<string>", "__main__"), TORCH], "<string>"),
        ([("/other/bin/train", "__main__"), TRAINER, TORCH, STANDARD], "lib/trainer.py"),
        ([(f"{sysconfig.get_path('scripts')}/train.py", "__main__"), TRAINER], "lib/trainer.py"),
        ([("<frozen runpy>", "runpy"), TRAINER, TORCH], "lib/trainer.py"),
        ([STANDARD, TORCH], None),
    ],
)
def test_the_line_is_the_users_innermost_or_else_a_librarys(stack, file):
    found = describe([(path.format(cwd=os.getcwd()), module) for path, module in stack])
    assert found == (file and f"{file}:7 in work")


def test_a_function_keeps_its_name_after_a_graph_break():
    assert describe([("/train.py", "__main__")], "torch_dynamo_resume_in_step_at_5") == "train.py:7 in step"


class Backend:
    def __init__(self):
        self.open, self.names, self.broken = set(), [], False

    def mark(self, name, earlier_ns):
        if self.broken:
            raise OSError("no room")
        self.names.append(name)
        self.open.add(token := object())
        return lambda: self.open.remove(token)


def test_the_sampler_is_hidden_and_leaves_nothing_behind():
    def state():
        return threading.enumerate(), list(gc.callbacks), gc.isenabled()

    backend, before, running = Backend(), state(), set(sys._current_frames())
    marks = WindowMarks(backend, channel := mock.Mock())
    try:
        marks.begin_step()
        while not backend.names or not backend.names[-1].startswith(SOURCE_MARK):
            time.sleep(0.01)
        assert threading.enumerate() == before[0]
        (sampler,) = set(sys._current_frames()) - running
    finally:
        marks.close()
    assert "test_marks.py:" in backend.names[-1]
    assert (state(), backend.open, channel.mock_calls) == (before, set(), [])
    for _ in range(1000):
        if sampler in sys._current_frames():
            time.sleep(0.01)
    assert sampler not in sys._current_frames()


def test_the_sampler_keeps_no_locals_of_the_program_alive():
    def sampled():
        activations = threading.Event()
        while not any(name.endswith(" in sampled") for name in backend.names):
            time.sleep(0.01)
        return weakref.ref(activations)

    marks, thresholds = WindowMarks(backend := Backend(), mock.Mock()), gc.get_threshold()
    gc.set_threshold(0)
    try:
        marks.begin_step()
        reference = sampled()
        marks.close()
        assert reference() is None
    finally:
        gc.set_threshold(*thresholds)


def test_an_error_costs_only_the_later_marks_and_is_noted_once():
    marks = WindowMarks(backend := Backend(), channel := mock.Mock())
    try:
        marks.begin_step()
        gc.collect(0)
        backend.broken = True
        gc.collect(0)
        backend.broken, marked = False, backend.names.count(f"{PHASE_MARK}gc")
        marks.begin_step()
        gc.collect(0)
    finally:
        marks.close()
    assert backend.names.count(f"{PHASE_MARK}gc") == marked > 0 and not backend.open
    (note,) = channel.mock_calls
    assert note[0] == "note" and "OSError: no room" in note.args[0]


def test_the_error_of_a_programs_signal_handler_reaches_the_program():
    def time_out(number, frame):
        raise TimeoutError

    marker = Marker(Backend(), channel := mock.Mock())
    marker.thread = threading.get_ident()
    before = signal.signal(signal.SIGVTALRM, time_out)
    try:
        with pytest.raises(TimeoutError):
            marker.safely(signal.raise_signal, signal.SIGVTALRM)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert not marker.stopped and channel.mock_calls == []


def test_kinetos_marks_get_tracks_on_which_they_nest_and_late_samples_are_dated_back(monkeypatch):
    marks = kineto_marks.KinetoMarks()
    comm = COMM_MARK + '{"op":"send"}'
    for name, start, end, earlier in [
        (f"{PHASE_MARK}gc", 2, 3, 0),
        (f"{PHASE_MARK}forward", 1, 5, 0),
        (f"{PHASE_MARK}compile", 4, 6, 0),
        (comm, 1, 9, 0),
        (comm, 2, 3, 0),
        (f"{SOURCE_MARK}a.py:1 in f", 1, 8, 0),
        (f"{SOURCE_MARK}é.py:2 in f", 8, 9, 6),
    ]:
        monkeypatch.setattr(kineto_marks, "time_ns", iter([7 + start * 1000, 7 + end * 1000]).__next__)
        marks.begin(name, earlier * 1000)()
    tracks = {}
    for event in json.loads(b"[%s]" % b"".join(marks.events(base_ns=7))[:-1]):
        if event["ph"] == "X":
            span = event["name"].partition(" ")[2], event["ts"], event["ts"] + event["dur"]
            tracks.setdefault(event["tid"], []).append(span)
    assert list(tracks.values()) == [
        [("a.py:1 in f", 1, 2), ("é.py:2 in f", 2, 9)],
        [('{"op":"send"}', 1, 9)],
        [('{"op":"send"}', 2, 3)],
        [("forward", 1, 5), ("gc", 2, 3)],
        [("compile", 4, 6)],
    ]


@pytest.mark.parametrize(("steps", "seconds"), [(0, 0.025), (1, 0.025), (6, 0.15)])
def test_short_steps_are_sampled_less_often(monkeypatch, steps, seconds):
    monkeypatch.setattr(samples, "monotonic_ns", lambda: 0)
    sampler = samples.StackSampler(Marker(Backend(), mock.Mock()))
    sampler.steps = steps
    monkeypatch.setattr(samples, "monotonic_ns", lambda: 25_000_000)
    assert sampler._tick() == seconds


@pytest.mark.parametrize(
    ("backends", "uses_gpu", "hooked"),
    [
        (["cuda:nccl", "cpu:gloo"], True, False),
        (["cpu:gloo,cuda:nccl"], False, True),
        (["cpu:gloo"], True, True),
    ],
)
def test_the_dispatcher_is_left_alone_where_nccl_carries_the_job(monkeypatch, backends, uses_gpu, hooked):
    groups = dict(enumerate(backends))
    c10d = mock.Mock(_world=mock.Mock(pg_map=groups, pg_backend_config=groups))
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", c10d)
    monkeypatch.setitem(sys.modules, "torch", mock.Mock())
    monkeypatch.setattr(gpu, "in_use", lambda: uses_gpu)
    with mock.patch.object(Collectives, "_install") as install:
        Collectives(mock.Mock(), mock.Mock()).install_if_needed()
    assert install.called is hooked
