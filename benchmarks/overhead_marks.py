"""The job that times the marks for overhead.py. It runs with `phases=false`, and turns them on by itself.

The machine's speed drifts by more than the marks cost, so the blocks are short. A sample is too rare for such
a block. So the sampler is timed apart, at a higher rate, and overhead.py scales that down to the real one.
"""

import json
import os
import random
import signal
import sys
import time

import torch
from overhead_job import DEVICE, build_step

from torchx_prof.agent import startup
from torchx_prof.agent.marks import samples
from torchx_prof.agent.marks.window_marks import WindowMarks
from torchx_prof.agent.steps import updates

VARIANTS = ("off", "off again", "phases", "samples")
TIMED_STEPS = 3
DENSE_INTERVAL_NS = 8_000_000


def main(rounds: int) -> None:
    train = build_step("launch-bound")
    agent = startup.process.agent
    while not agent.recorder.recording:
        if agent.counter.step > 100:
            sys.exit("the window did not open")
        train()
    intervals = samples.INTERVAL_NS, samples.INTERVAL_IN_SHORT_STEPS_NS
    samples.INTERVAL_NS = samples.INTERVAL_IN_SHORT_STEPS_NS = DENSE_INTERVAL_NS
    marks = WindowMarks(agent.recorder.backend, agent.channel)
    marks.begin_step()
    marks._sampler.stop()
    wrap_update = updates.wrap_update

    def seconds_per_step(variant: str, steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            if variant == "phases":
                marks.begin_step()
            train()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

    def block(variant: str) -> float:
        # Patching a class empties Python's caches, once in a real window. Here every block begins with that.
        marks._patches.lift()
        marks._patches.apply()
        updates.wrap_update = wrap_update if variant == "phases" else None
        if variant != "phases":
            marks._patches.lift()
        sampler = samples.StackSampler(marks._marker)
        if variant == "samples":
            sampler.follow_this_thread()
            sampler.start()
        seconds_per_step(variant, 1)
        seconds = seconds_per_step(variant, TIMED_STEPS)
        sampler.stop()
        return seconds

    orders = (random.Random(number).sample(VARIANTS, len(VARIANTS)) for number in range(rounds))
    results = [{variant: block(variant) for variant in order} for order in orders]
    short = sorted(row["off"] for row in results)[rounds // 2] * 1e9 < intervals[0]
    print(json.dumps({"rounds": results, "rate": DENSE_INTERVAL_NS / intervals[short]}), flush=True)
    # Saving a trace of this size would take longer than the measurement.
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]))
