"""The job that times the marks for overhead.py. It runs with `phases=false`, and turns them on by itself."""

import json
import os
import random
import signal
import sys
import time

import torch
from overhead_job import DEVICE, build_step

from torchx_prof.agent import startup
from torchx_prof.agent.marks.window_marks import WindowMarks

VARIANTS = ("off", "on", "off again")
# A window pays once for starting the sampler, and for Python's specialising its bytecode again.
SETTLING_STEPS = 3


def main(block: int, rounds: int) -> None:
    train = build_step("launch-bound")
    agent = startup.process.agent

    def seconds_per_step(steps: int, marks: WindowMarks | None = None) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            if marks is not None:
                marks.begin_step()
            train()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

    while not agent.recorder.recording:
        if agent.counter.step > 100:
            sys.exit("the window did not open")
        train()
    results = []
    for number in range(rounds):
        results.append(blocks := {})
        for variant in random.Random(number).sample(VARIANTS, len(VARIANTS)):
            marks = WindowMarks(agent.recorder.backend, agent.channel) if variant == "on" else None
            seconds_per_step(SETTLING_STEPS, marks)
            blocks[variant] = seconds_per_step(block, marks)
            if marks is not None:
                marks.close()
    print(json.dumps({"rounds": results}), flush=True)
    # Saving a trace of this size would take longer than the measurement.
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
