"""Any order of steps, signals, exits and failures of nsys: the rank ends, and its status tells the truth."""

import contextlib
import shutil
import signal
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.node.simulation import SimulatedRank
from torchx_prof import RunFailed
from torchx_prof.schedule import WindowState

SAVE_TIMEOUT_S = 10
lives = precondition(lambda self: self.rank.program.returncode is None)
runs = precondition(lambda self: self.rank.program.returncode is None and not self.rank.program.blocked)


class RankMachine(RuleBasedStateMachine):
    @initialize(
        backend=st.sampled_from(["nsys", "torch"]),
        steps=st.sampled_from(["2:5", "1:3,3:4,6:9", "0:2,4:6", "all"]),
        processes=st.integers(1, 2),
        prompt=st.booleans(),
        trained=st.sampled_from([3, 1, 4, 0]),
        lead=st.sampled_from([0, 5]),
        watch=st.booleans(),
    )
    def start(self, backend, steps, processes, prompt, trained, lead, watch):
        self.folder = tempfile.TemporaryDirectory()
        options = {"backend": backend, "steps": steps, "save_timeout": SAVE_TIMEOUT_S, "watch": watch}
        self.rank = SimulatedRank(Path(self.folder.name), processes, **options)
        self.rank.prompt = prompt
        self.signals, self.own_code, self.got_term = [], None, False
        self.rank.train(lead * (processes - 1), processes=slice(1))
        self.rank.train(trained)

    @runs
    @rule(count=st.integers(1, 4), processes=st.sampled_from([slice(None), slice(1), slice(1, 2)]))
    def train(self, count, processes):
        self.rank.train(count, processes)

    @lives
    @rule(
        number=st.sampled_from(
            [signal.SIGTERM, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGURG]
        ),
        blocked=st.booleans(),
        then_s=st.sampled_from([0, 3, 25]),
    )
    def a_signal_comes(self, number, blocked, then_s):
        self.rank.program.blocked = blocked
        self.signals += [number] * (number != signal.SIGURG)
        self.rank.signal(number)
        if number == signal.SIGTERM:
            self.got_term = True
        self.rank.wait(then_s)

    @runs
    @rule(code=st.sampled_from([0, 3, -signal.SIGKILL]))
    def the_program_ends(self, code):
        self.own_code = 128 - code if code < 0 else code
        if code < 0:
            self.rank.program.returncode = code
        else:
            self.rank.exit(code)

    @rule(failure=st.sampled_from(["crash", "hang", "stopped", "keeper", "import"]))
    def nsys_fails(self, failure):
        rank = self.rank
        match failure:
            case "crash":
                rank.nsys.crash = "nsys's daemon was killed or crashed"
            case "hang":
                # One that has exited must not come back to life.
                rank.nsys.hangs = rank.nsys.running
            case "stopped":
                rank.children.stalls.stopped_nsys = "nsys was stopped by a signal"
            case "keeper":
                rank.program.keeper_was_killed = True
            case "import":
                rank.nsys.write(".qdstrm")

    @rule(failure=st.sampled_from(["obstacle", "broken", "saver", "scratch"]))
    def something_else_fails(self, failure):
        if failure == "scratch":
            shutil.rmtree(self.rank.scratch.path, ignore_errors=True)
        elif failure == "saver":
            for saver in self.rank.busy_savers:
                saver.end(-signal.SIGKILL)
        else:
            setattr(self.rank.profilers[-1], failure, "it is busy")

    @rule()
    def nsys_and_the_saver_finish(self):
        self.rank.nsys.write()
        for saver in self.rank.busy_savers:
            saver.finish()
        self.rank.poll()

    @rule(start=st.integers(0, 15), length=st.integers(1, 3))
    def a_window_is_asked_for(self, start, length):
        with contextlib.suppress(RunFailed):
            self.rank.capture.add_window(range(start, start + length))

    @rule(seconds=st.sampled_from([0.1, 1.5, 6, 32]))
    def time_passes(self, seconds):
        self.rank.wait(seconds)

    @invariant()
    def the_supervisor_has_no_fault(self):
        assert not [note for note in self.rank.status.notes if "supervisor" in note]

    @invariant()
    def the_program_gets_each_signal_once_and_is_killed_only_after_a_term(self):
        assert self.rank.program.signals == self.signals
        assert not self.rank.program.killed or self.got_term

    @invariant()
    def nsys_is_stopped_once_at_most_and_never_for_an_undisturbed_job(self):
        assert self.rank.nsys.stops <= (self.rank.capture._state.interruption is not None)

    @invariant()
    def no_file_is_saved_twice(self):
        paths = [path for saver in self.rank.children.savers for _, path, _ in saver.order.files]
        assert len(paths) == len(set(paths))

    @invariant()
    def a_complete_window_holds_its_own_steps_and_any_other_has_a_reason(self):
        for result in self.rank.status.windows:
            window = self.rank.capture.schedule[result.index]
            assert (result.status == "complete") == (not result.reason)
            if result.status == "complete" and self.rank.profile.steps != "all":
                assert result.steps == list(window.steps)

    def teardown(self):
        rank = self.rank
        if not rank.program.blocked:
            rank.train(10)
        if rank.program.returncode is None:
            self.the_program_ends(0)
        # With no more help from nsys or the savers, each may take its `save_timeout` and no longer.
        most_saves = len(rank.capture.schedule) * len(rank.profilers)
        rank.seconds_until(lambda: rank.ended, limit_s=(1 + most_saves) * (SAVE_TIMEOUT_S + 1))
        status = rank.finish()
        assert (
            status.exit_code == rank.supervisor.exit_code == (143 if self.own_code is None else self.own_code)
        )
        assert status.state == "ended" and status.settled
        assert set(rank.states) <= {WindowState.SAVED, WindowState.LOST}
        unreached = [int(n.split()[5]) for n in status.notes if n.startswith("the job ended before window")]
        assert sorted(unreached + [result.index for result in status.windows]) == list(
            range(len(rank.states))
        )
        assert (
            (status.status == "complete") == (not status.reason) == all(not w.reason for w in status.windows)
        )
        assert not (rank.profile.backend == "nsys" and rank.nsys.running)
        self.the_supervisor_has_no_fault()
        self.no_file_is_saved_twice()
        self.a_complete_window_holds_its_own_steps_and_any_other_has_a_reason()
        self.folder.cleanup()


RankMachine.TestCase.settings = settings(max_examples=250, stateful_step_count=20)
TestRankMachine = RankMachine.TestCase
