"""Holds the report's predicted savings against reality: each job runs with a fault, and again without it."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from report_measure import SHARED, check

from torchx_prof import load_report
from torchx_prof.nsys.program import find_nsys

JOB = Path(__file__).resolve().parent.parent / "tests" / "programs" / "slow_job.py"
FIRST_STEP = 3
TOLERANCE = 0.2


class Case(NamedTuple):
    name: str
    kind: str  # of the finding whose saving is the prediction
    backend: str
    ranks: int
    job: str
    faulty: str
    mended: str  # as the finding's `assumes` says
    steps: int = 8


CASES = [
    Case("slow DataLoader", "input_stall", "nsys", 2, "ddp", "load=0.2", "load=0"),
    Case("one rank's slow shard", "straggler", "torch", 3, "ddp", "load=0,0.15,0", "load=0"),
    Case("late by 300 and 200 ms", "straggler", "nsys", 4, "ddp log=0,0,0.2,0", "load=0,0.3,0,0", "load=0"),
    Case("one slow rank", "straggler", "nsys", 2, "ddp", "work=0.03,0.06", "work=0.03"),
    Case("1F1B, heavy last stage", "pipeline_imbalance", "torch", 2, "1f1b", "work=0.02,0.06", "work=0.04"),
    Case(
        "GPipe, heavy middle stage", "pipeline_imbalance", "nsys", 3, "gpipe", "work=.02,.05,.02", "work=.03"
    ),
    Case("a pause every tenth step", "spikes", "torch", 2, "ddp", "pause=0,1", "pause=0", steps=20),
]


def run_job(case: Case, setting: str, wrapper: list[str]) -> float:
    """The step in nanoseconds, by the job's own clock: the mean for spikes, and else the median."""
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={case.ranks}",
    ]
    job = [sys.executable, str(JOB), *case.job.split(), setting, f"steps={FIRST_STEP + case.steps}"]
    done = subprocess.run([*torchrun, "--no-python", *wrapper, *job], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{case.name} failed:\n{done.stderr[-2000:]}")
    ends = json.loads(done.stdout[done.stdout.index('{"ends"') :].splitlines()[0])["ends"]
    steps = [1e9 * (later - earlier) for earlier, later in itertools.pairwise(ends[FIRST_STEP - 1 :])]
    return statistics.fmean(steps) if case.kind == "spikes" else statistics.median(steps)


def predicted(case: Case, nsys: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--backend={case.backend}", f"--steps={FIRST_STEP}:{FIRST_STEP + case.steps}"]
        options += [f"--out={folder}/run", f"--nsys={nsys}", "--gpu_metrics=off"]
        run_job(case, case.faulty, [sys.executable, "-m", "torchx_prof", "exec", *options, "--"])
        findings = load_report(f"{folder}/run").findings
    return next((finding.saves_ns_per_step or 0 for finding in findings if finding.kind == case.kind), 0)


def heavy_last_stage(folder: Path) -> bool:
    report = load_report(folder)
    saves = next(f.saves_ns_per_step or 0 for f in report.findings if f.kind == "pipeline_imbalance")
    print(f"heavy-last-stage: predicted {saves / 1e6:.0f} ms, by its authors' simulator 330 ms")
    replayed = (report.replayed_step_ns or 0) / (report.step_ns or 1)
    met = check("error of the saving", abs(saves / 330e6 - 1), most=0.25)
    return met & check("error of the unchanged replay", abs(replayed - 1), most=0.03)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nsys", help="default: search")
    parser.add_argument(
        "--pipeline", type=Path, default=SHARED / "public-traces/straggler-analysis/heavy-last-stage"
    )
    args = parser.parse_args()
    if (nsys := find_nsys(args.nsys)) is None or not args.pipeline.is_dir():
        parser.error(f"this needs nsys and {args.pipeline}; give --nsys and --pipeline")
    met = True
    for case in CASES:
        prediction = predicted(case, nsys)
        # Both without a profiler, as the job would really run.
        measured = run_job(case, case.faulty, []) - run_job(case, case.mended, [])
        print(
            f"{case.name}, {case.backend}: {prediction / 1e6:.0f} ms predicted, {measured / 1e6:.0f} measured"
        )
        met &= check("error", abs(prediction / measured - 1), most=TOLERANCE)
    return 0 if met & heavy_last_stage(args.pipeline) else 1


if __name__ == "__main__":
    sys.exit(main())
