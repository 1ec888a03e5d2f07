"""Fifty captures at step times from 10 ms to 2 s. Too slow for the default tests, so run it by name."""

import random
import time

import pytest

from tests.jobs.test_capture import LONG_JOB, stop, training
from tests.support.runs import captured, on_each
from torchx_prof import Profile, submit


@pytest.mark.parametrize("backend", ["nsys", "torch"])
@pytest.mark.parametrize("step_s", [2, 0.5, 0.1, 0.03, 0.01])
def test_five_captures_hold_the_same_steps_on_all_ranks(cluster, backend, step_s):
    chance, profile = random.Random(step_s), Profile(steps="none", backend=backend)
    # gloo and Python take the other 5 ms, and far more with four ranks on two cores.
    per_node = 2 if step_s > 0.01 else 1
    job = training(
        submit([*LONG_JOB, f"work={step_s - 0.005}"], nodes=2, ranks_per_node=per_node, profile=profile)
    )
    for index in range(5):
        time.sleep(chance.uniform(0, 3))
        count, began = chance.randint(1, 6), time.monotonic()
        report = job.capture(count)
        (window,) = report.windows
        print(
            f"{backend}, {job.status().progress}: steps {window.steps} after {time.monotonic() - began:.0f} s"
        )
        assert report.complete and len(window.steps) == count
        assert captured(job.run_dir, window=index) == on_each(2 * per_node, window.steps)
    stop(job)
