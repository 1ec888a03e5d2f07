"""nsys's daemon dies now and then as it starts."""

import shlex
import sys
from pathlib import Path

import pytest

from tests.support.cluster import eventually
from tests.support.faulty_nsys import failing_at_first
from tests.support.runs import LIGHT, captured, succeeded
from torchx_prof import Profile, submit

# Runs in the keeper's place. The keeper then comes up late, when the next nsys is awaited.
KILL_DAEMON = """
kill -KILL $(pgrep --full -- "[-]-start-agent.*$0")
until [ -e "again.$0" ]; do sleep 0.01; done
exec "$@"
"""
WRAPPER = """
import os, pathlib, sys, time
words, starts = sys.argv[1:], pathlib.Path("starts")
if "/bin/sh" in words:
    (session,) = (word.partition("=")[2] for word in words if word.startswith("--session-new="))
    earlier = starts.read_text().split() if starts.exists() else []
    starts.write_text(" ".join([*earlier, session]))
    if earlier:
        pathlib.Path(f"again.{earlier[-1]}").touch()
        time.sleep(0.5)
    if len(earlier) < TIMES:
        at = words.index("/bin/sh")
        words[at:at] = ["/bin/sh", "-c", KILL_DAEMON, session]
os.execv(NSYS, [NSYS, *words])
"""


def crashing(nsys, times):
    """The real nsys, whose daemon is killed in its first starts."""
    Path("wrapper.py").write_text(f"NSYS, TIMES, KILL_DAEMON = {(nsys, times, KILL_DAEMON)!r}{WRAPPER}")
    script = Path("nsys").absolute()
    script.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, f"{script.parent}/wrapper.py"])} "$@"\n')
    script.chmod(0o755)
    return script


@pytest.mark.parametrize(("steps", "marked"), [("1:3", [1, 2]), ("all", list(range(1, 8)))])
def test_a_crashed_start_is_tried_again_with_the_same_options(cluster, nsys, steps, marked):
    profile = Profile(steps=steps, nsys=crashing(nsys, times=1), trace="nvtx,osrt")
    job = submit(LIGHT, profile=profile)
    (rank,) = succeeded(job).ranks
    # The second start may crash by itself.
    assert len(Path("starts").read_text().split()) in (2, 3)
    assert rank.status == "complete"
    assert not any("refused" in note for note in rank.notes)
    assert captured(job.run_dir) == {0: marked}
    assert job.logs(0).count("out of rank 0") == 1
    assert cluster.leftovers() == {}


@pytest.mark.parametrize("ending", ["echo Connection reset by peer; exit 1", "kill -KILL $$"])
def test_a_start_is_tried_again_whatever_nsys_says_of_it(cluster, nsys, ending):
    """A dying daemon rarely gives the first of these, so it is replayed."""
    script = failing_at_first(nsys, "*--session-new=*", ending)
    job = submit(LIGHT, profile=Profile(steps="1:3", nsys=script, trace="nvtx,osrt"))
    (rank,) = succeeded(job).ranks
    assert Path("failed").exists()
    assert not any("refused" in note for note in rank.notes)
    assert captured(job.run_dir) == {0: [1, 2]}


def test_what_a_crashed_start_leaves_does_not_hold_the_report_back(cluster, nsys):
    job = submit(LIGHT, env={"HOLD": "5:go"}, profile=Profile(steps="1:3", nsys=crashing(nsys, times=1)))
    eventually(lambda: job.status().ranks[0].settled)
    assert captured(job.run_dir) == {0: [1, 2]}


def test_an_nsys_that_always_crashes_costs_no_training(cluster, nsys):
    job = submit(LIGHT, profile=Profile(steps="1:3", nsys=crashing(nsys, times=99)))
    (rank,) = succeeded(job).ranks
    assert rank.status == "missing" and rank.reason.startswith("nsys cannot start: ")
    assert len(Path("starts").read_text().split()) == 3
    assert job.logs(0).count("out of rank 0") == 1
    assert cluster.leftovers() == {}
