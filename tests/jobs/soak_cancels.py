"""Twenty cancels at random moments inside the window. Too slow for the default tests, so run it by name."""

import random
import time
from pathlib import Path

import pytest

from tests.support.cluster import eventually
from tests.support.runs import PROGRAMS, WAIT_S, captured
from torchx_prof import Profile, submit

FIRST = 3


def finished(rank):
    log = Path(f"finished.{rank}")
    return [step for step in map(int, log.read_text().split()) if step >= FIRST] if log.exists() else []


@pytest.mark.parametrize("seed", range(20))
def test_a_cancel_loses_no_finished_step(cluster, seed):
    profile = Profile(steps=f"{FIRST}:1000000")
    job = submit(["python", PROGRAMS / "endless.py"], nodes=2, ranks_per_node=2, profile=profile)
    eventually(lambda: all(map(finished, range(4))))
    time.sleep(random.Random(seed).uniform(0, 3))
    job.cancel()
    status = job.wait(WAIT_S)
    traces = captured(job.run_dir)
    for rank in status.ranks:
        assert rank.status == "partial"
        assert set(finished(rank.rank)) <= set(traces[rank.rank])
        assert set(finished(rank.rank)) <= set(rank.windows[0].steps)
    assert cluster.leftovers() == {}
    print(f"{sum(len(finished(rank)) for rank in range(4))} finished steps kept")
