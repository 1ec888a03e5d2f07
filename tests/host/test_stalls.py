import signal
import subprocess

import pytest

from tests.support.clock import FakeClock
from tests.support.cluster import eventually
from torchx_prof.host import processes
from torchx_prof.host.stalls import StallWatch


@pytest.fixture
def stopped():
    with subprocess.Popen(["sleep", "600"]) as process:
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: processes.is_stopped(process.pid))
        yield process.pid
        process.kill()


def looks_until(pid, condition):
    watch = StallWatch(clock := FakeClock())
    watch.watch([pid])
    for look in range(1, 100):
        # Only one look a second counts.
        watch.look()
        watch.look()
        if condition(watch):
            return look
        clock.sleep(1)
    return None


def test_a_stopped_helper_is_woken_at_the_second_look(stopped):
    assert looks_until(stopped, lambda watch: not processes.is_stopped(stopped)) == 2


def test_a_stopped_nsys_is_given_up_after_fifteen_looks(stopped, monkeypatch):
    monkeypatch.setattr(processes, "is_nsys", lambda pid: True)
    assert looks_until(stopped, lambda watch: watch.stopped_nsys) == 15
    assert processes.is_stopped(stopped)
