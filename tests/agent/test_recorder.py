"""The agent's state machine, with no torch and no nsys."""

import contextlib
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.agent.fakes import FakeProfiler, of_kind, start_agent
from tests.support.clock import FakeClock
from torchx_prof import protocol
from torchx_prof.agent.backends.call_thread import CallThread
from torchx_prof.agent.backends.peers import Peers
from torchx_prof.node.capture.agent_link import AgentLink
from torchx_prof.schedule import NEVER, Schedule, Window, WindowState


class Process:
    def __init__(self, scratch, **options):
        self.clock, self.link, self.profiler = FakeClock(), AgentLink(scratch), FakeProfiler()
        self.agent = start_agent(scratch, self.clock, self.profiler, **options)
        self._events = []

    def train(self, steps, step_s=0.1):
        for _ in range(steps):
            self.clock.sleep(step_s)
            self.agent.step_called()

    def sent(self, kind):
        self._events += self.link.receive()
        return of_kind(self._events, kind)

    @property
    def states(self):
        return [window.state for window in self.agent.recorder.schedule]


@pytest.fixture
def new_process(tmp_path):
    started = []
    yield lambda **options: started.append(Process(tmp_path, **options)) or started[0]
    started[0].link.close()


def test_a_window_goes_through_its_states_and_holds_signals_until_the_profiler_is_done(new_process):
    process, seen = new_process(steps="2:4"), []
    process.profiler.closing = True
    for step in range(6):
        seen.append((*process.states, process.agent.recorder.guard.engaged))
        process.profiler.closing = step < 4
        process.train(1)
    assert seen == [
        *(
            (WindowState.PLANNED, False),
            (WindowState.OPENING, False),
            (WindowState.OPEN, True),
            (WindowState.OPEN, True),
        ),
        *((WindowState.CLOSING, True), (WindowState.SAVING, False)),
    ]
    assert process.profiler.traces == {0: [2, 3]}


def test_progress_is_sent_once_a_second(new_process):
    process = new_process(steps="1000:1001")
    process.train(20, step_s=0.25)
    assert [event.steps for event in process.sent(protocol.Progress)] == [1, 5, 9, 13, 17]


def test_an_added_window_keeps_its_id_and_is_warmed_up(new_process):
    process = new_process(steps="50:51")
    process.train(3)
    process.link.send(protocol.AddWindow(1, 20, 22))
    process.link.send(protocol.AddWindow(2, 60, 61))
    process.train(70)
    assert process.profiler.traces == {1: [20, 21], 0: [50], 2: [60]}
    assert process.profiler.warmed_up == [1, 0, 2]


def test_a_rank_that_hears_too_late_records_what_is_left_and_says_why(new_process):
    process = new_process(steps="none")
    process.train(3, step_s=1)
    process.link.send(protocol.AddWindow(0, 0, 2))
    process.link.send(protocol.AddWindow(1, 2, 7))
    process.train(9, step_s=1)
    late = "the rank heard of the window only at step 4"
    assert process.profiler.traces == {1: [4, 5, 6]}
    assert [(event.window, event.text) for event in process.sent(protocol.Missed)] == [(1, late)]
    assert [event.cut for event in process.sent(protocol.Closed)] == [
        f"the window 0:2 was over: {late}",
        None,
    ]
    assert process.sent(protocol.Note) == []


def test_steps_count_from_the_first_step(new_process):
    process = new_process(steps="10:15,4998:5002,5010:5012", first_step=5000)
    process.train(20)
    assert process.profiler.traces == {1: [5000, 5001], 2: [5010, 5011]}
    assert process.sent(protocol.Closed)[0].cut == "the window 10:15 was over: the job's first step was 5000"
    assert [event.window for event in process.sent(protocol.Missed)] == [1]


@pytest.mark.parametrize(
    ("exception", "code", "by_exit"),
    [(None, None, True), (None, 0, True), (None, 3, False), ("Oops", None, False)],
)
def test_only_an_exit_whose_code_is_unknown_is_flagged(new_process, exception, code, by_exit):
    process = new_process(steps="2:9")
    process.train(4)
    process.agent.process_ends(exception, code)
    assert [(event.steps, event.by_exit) for event in process.sent(protocol.Closed)] == [([2, 4], by_exit)]


@pytest.mark.parametrize(("release_after_s", "waited_s"), [(3, 3), (None, 15 * 60)])
def test_after_exit_waits_for_the_release_but_not_for_ever(new_process, release_after_s, waited_s):
    process = new_process(steps="1:2", after="exit")
    process.train(1)
    began = process.clock.now

    def supervisor():
        if release_after_s and process.clock.now - began > release_after_s:
            process.link.send(protocol.Release())
        process.clock.now += 0 if release_after_s else 0.95

    process.clock.meanwhile = supervisor
    with pytest.raises(SystemExit):
        process.agent.step_called()
    assert process.clock.now - began == pytest.approx(waited_s, abs=1)
    assert len(process.sent(protocol.Finished)) == 1


def test_the_wait_for_a_call_that_never_returns_has_a_limit():
    clock, daemon = FakeClock(), threading.Event()
    calls, began = CallThread(clock), clock.now
    calls.submit(daemon.wait)
    assert not calls.wait(10, hopeless=lambda: clock.now > began + 1)
    assert clock.now - began == pytest.approx(1, abs=0.01)
    assert not calls.wait(10, hopeless=lambda: False)
    assert clock.now - began == pytest.approx(10, abs=0.01)
    daemon.set()


@pytest.mark.parametrize(("hurry", "waited_s"), [(False, 60), (True, 3)])
def test_a_peer_that_never_finishes_the_window_holds_nsys_open_only_so_long(
    new_process, tmp_path, hurry, waited_s
):
    process, ended = new_process(), []
    peers = Peers(str(tmp_path), process.agent.channel, process.clock)
    peers.enter(0, lambda: None)
    began = process.clock.now
    with sleeper() as other:
        (tmp_path / "peers" / f"member.{other.pid}").touch()
        peers.leave(0, lambda: ended.append(process.clock.now - began), hurry)
    assert ended == [pytest.approx(waited_s, abs=0.1)]


def sleeper():
    """Lives until the end of the `with` block closes its input."""
    return subprocess.Popen(["cat"], stdin=subprocess.PIPE)


class AgentMachine(RuleBasedStateMachine):
    @initialize(steps=st.sampled_from(["0:2", "2:5", "1:2,2:4,7:9", "3:4,9:30", "all", "none"]))
    def start(self, steps):
        self.folder = tempfile.TemporaryDirectory()
        self.process = Process(Path(self.folder.name), steps=steps)
        self.asked = Schedule(Window, steps)
        self.steps, self.stopped_with = 0, None

    @rule(count=st.integers(1, 4), step_s=st.sampled_from([0.1, 2]))
    def train(self, count, step_s):
        self.process.train(count, step_s)
        self.steps += count

    @rule(ahead=st.integers(-1, 6), length=st.integers(1, 3))
    def add_a_window(self, ahead, length):
        with contextlib.suppress(ValueError):
            first = max(self.steps + ahead, 0)
            window = self.asked.add(range(first, first + length))
            self.process.link.send(protocol.AddWindow(window.id, window.steps.start, window.steps.stop))

    @precondition(lambda self: self.stopped_with is None)
    @rule()
    def stop(self):
        self.process.link.send(protocol.Stop("told to"))
        self.stopped_with = self.process.sent(protocol.Opened)

    @rule()
    def a_handled_signal_comes(self):
        self.process.agent.recorder.cut("SIGTERM", 5)

    @rule()
    def another_profiler_starts(self):
        self.process.agent.recorder.give_way("another profiler")

    @rule(
        change=st.sampled_from(
            [("obstacle", "busy"), ("obstacle", None), ("broken", True), ("closing", True)]
        )
    )
    def the_profiler_changes(self, change):
        setattr(self.process.profiler, *change)

    @rule()
    def the_profiler_finishes_closing(self):
        self.process.profiler.closing = False

    @invariant()
    def steps_are_counted_whatever_happens(self):
        assert self.process.agent.counter.step == self.steps

    @invariant()
    def signals_are_guarded_exactly_while_a_window_is_at_risk(self):
        states = self.process.states
        assert states.count(WindowState.OPEN) == self.process.profiler.is_open
        assert self.process.agent.recorder.guard.engaged == (
            WindowState.OPEN in states or WindowState.CLOSING in states
        )

    @invariant()
    def no_window_opens_after_a_stop(self):
        assert self.stopped_with in (None, self.process.sent(protocol.Opened))

    @invariant()
    def a_window_holds_its_own_steps_or_says_why_not(self):
        for closed in self.process.sent(protocol.Closed):
            marks, asked = (
                self.process.profiler.traces.get(closed.window, []),
                self.asked[closed.window].steps,
            )
            if closed.window in [event.window for event in self.process.sent(protocol.Missed)]:
                asked = range(closed.steps[0], asked.stop)
            assert marks == list(range(*closed.steps)) == list(asked[: len(marks)])
            assert closed.cut or len(marks) == len(asked) or asked.stop == NEVER

    def teardown(self):
        process = self.process
        process.profiler.closing = False
        self.train(8, step_s=2)
        process.agent.process_ends(None, None)
        self.a_window_holds_its_own_steps_or_says_why_not()
        self.no_window_opens_after_a_stop()
        assert set(process.states) <= {WindowState.SAVING, WindowState.LOST}
        closed = [event.window for event in process.sent(protocol.Closed)]
        assert len(closed) == len(set(closed))
        assert {event.window for event in process.sent(protocol.Opened)} <= set(closed)
        assert [event.text for event in process.sent(protocol.Fault)] in (
            [],
            ["RuntimeError: the profiler broke"],
        )
        process.link.close()
        self.folder.cleanup()


AgentMachine.TestCase.settings = settings(max_examples=150, stateful_step_count=20)
TestAgentMachine = AgentMachine.TestCase
