"""What profiling costs a job: bare, under a hand-written nsys line, and under torchx_prof, in turn.

Before that, what the marks of the `phases` option add to a step inside the window.
"""

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from torchx_prof import Profile
from torchx_prof.nsys.fit import fit, known_flags
from torchx_prof.nsys.program import find_nsys
from torchx_prof.plan.nsys_flags import nsys_flags, spell
from torchx_prof.rundir.folder import RunDir

# Steps before the window, in it, and after it: about two seconds each.
PHASE_STEPS = {"launch-bound": 700, "compute-bound": 60}
# Each pair is a variant and the one that it is held against. The first shows the noise.
COMPARISONS = [
    ("bare again", "bare"),
    ("not profiled", "bare"),
    ("by hand", "bare"),
    ("torchx_prof", "by hand"),
]
STEP_TIMES = ("before", "inside", "after")
WAITS = ("start-up", "opening", "closing", "longest after")
# Rounds of blocks to a window. Kineto keeps a whole window in memory.
MARKS_ROUNDS = {"nsys": 150, "torch": 40}
NSYS_STARTS = 3


def command(variant: str, kind: str, count: int, nsys: str, folder: Path) -> list[str]:
    window = f"{count}:{2 * count}"
    job = [sys.executable, str(Path(__file__).with_name("overhead_job.py")), kind, str(3 * count)]
    if variant.startswith("bare"):
        return [*job, ""]
    if variant == "by hand":
        flags = fit(nsys_flags(Profile(), metrics=False), known_flags(nsys, folder), Profile())
        flags |= {"nvtx-capture": "window@by_hand", "output": str(folder / "report")}
        # In our `async` mode, nsys would drop its import if the program ended first.
        flags["capture-range-end"] = "stop"
        return [nsys, "profile", *spell(flags), "--show-output=true", *job, window]
    options = [f"--steps={window}", f"--out={folder}/run", f"--nsys={nsys}", "--gpu_metrics=off"]
    ranks = "--ranks=" if variant == "not profiled" else "--ranks=all"
    return [sys.executable, "-m", "torchx_prof", "exec", *options, ranks, "--", *job, ""]


def run_job(variant: str, kind: str, count: int, nsys: str, folder: Path) -> tuple[float, str]:
    """When the job was launched, and its output."""
    words, by_hand = command(variant, kind, count, nsys, folder), variant == "by hand"
    # With no supervisor, a dead daemon or a failed import costs the run, so it is made again.
    for _ in range(NSYS_STARTS):
        for left in folder.glob("report*"):
            left.unlink()
        launched = time.time()
        done = subprocess.run(words, capture_output=True, text=True, check=not by_hand)
        if not by_hand or (done.returncode == 0 and any(folder.glob("report*.nsys-rep"))):
            return launched, done.stdout
    sys.exit(f"the hand-written line recorded nothing; nsys 2024 needs nvtx 0.2.10\n{done.stderr[-2000:]}")


def measure(variant: str, kind: str, count: int, nsys: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        launched, output = run_job(variant, kind, count, nsys, folder := Path(name))
        if variant == "torchx_prof" and (status := RunDir(folder / "run").attempt().status(0)).reason:
            sys.exit(f"torchx_prof recorded nothing: {status.reason}")
    ends = json.loads(output[output.index('{"started"') :].splitlines()[0])["ends"]
    steps = [later - earlier for earlier, later in itertools.pairwise(ends)]
    first, stop = count, 2 * count
    return {
        "before": undisturbed(steps[5 : first - 1]),
        "inside": undisturbed(steps[first + 1 : stop - 1]),
        "after": undisturbed(steps[stop + 1 :]),
        "start-up": ends[0] - launched,
        # The two steps around each edge, wherever in them the stall falls.
        "opening": sum(steps[first - 1 : first + 1]),
        "closing": sum(steps[stop - 1 : stop + 1]),
        # nsys stops while training goes on, so a stall could fall in any later step.
        "longest after": max(steps[stop - 1 :]),
    }


def measure_marks(backend: str, rounds: int, nsys: str) -> dict:
    """Separate runs differ by more than the marks cost, so one window has them on and off in turn."""
    job = [sys.executable, str(Path(__file__).with_name("overhead_marks.py")), str(rounds)]
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--backend={backend}", "--steps=5:1000000", "--phases=false"]
        options += [f"--out={folder}/run", f"--nsys={nsys}", "--gpu_metrics=off"]
        words = [sys.executable, "-m", "torchx_prof", "exec", *options, "--", *job]
        done = subprocess.run(words, capture_output=True, text=True)
    if (start := done.stdout.find('{"rounds"')) < 0:
        sys.exit(f"the job that times the marks failed: {done.stderr[-2000:]}")
    return json.loads(done.stdout[start:].splitlines()[0])


def print_marks_table(windows: int, quick: bool, nsys: str) -> None:
    columns = ("off, ms", "off again", "phases", "dense samples", "phases and samples")
    print(f"\n| launch-bound, inside | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for backend, rounds in MARKS_ROUNDS.items():
        runs = [measure_marks(backend, 2 if quick else rounds, nsys) for _ in range(windows)]
        found = [row for run in runs for row in run["rounds"]]
        ratios = [[row[name] / row["off"] for row in found] for name in ("off again", "phases", "samples")]
        _, phases, dense = map(statistics.median, ratios)
        cells = [f"{statistics.median(row['off'] for row in found) * 1000:.2f}", *map(spread, ratios)]
        print(
            f"| {backend} | {' | '.join(cells)} | {phases + (dense - 1) * runs[0]['rate']:.3f} |", flush=True
        )


def undisturbed(steps: list[float]) -> float:
    """The first decile. A shared machine slows whole stretches; a cost per step shows in every step."""
    return statistics.quantiles(steps, n=10)[0]


def spread(ratios: list[float]) -> str:
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{middle:.3f} ({low:.2f}-{high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="at least 2")
    parser.add_argument("--quick", action="store_true", help="2 rounds of short jobs, against nsys by hand")
    parser.add_argument("--marks", action="store_true", help="only the cost of phases and stack samples")
    args = parser.parse_args()
    rounds, comparisons = (2, COMPARISONS[-1:]) if args.quick else (max(args.rounds, 2), COMPARISONS)
    nsys = find_nsys() or sys.exit("nsys was not found; run scripts/get-nsys.sh")
    print_marks_table(1 if args.quick else rounds, args.quick, nsys)
    if args.marks:
        return
    variants = list(dict.fromkeys(itertools.chain(*comparisons)))
    columns = (*STEP_TIMES, *WAITS)
    for kind, steps in PHASE_STEPS.items():
        count = steps // 4 if args.quick else steps
        runs: dict[str, list[dict[str, float]]] = {variant: [] for variant in variants}
        for number in range(rounds):
            for variant in random.Random(number).sample(variants, len(variants)):
                runs[variant].append(measure(variant, kind, count, nsys))
        print(f"\n| {kind} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
        for variant in filter(runs.__contains__, ("bare", "by hand", "torchx_prof")):
            medians = (statistics.median(run[column] for run in runs[variant]) for column in columns)
            print(f"| {variant}, ms | {' | '.join(f'{median * 1000:.2f}' for median in medians)} |")
        for variant, base in comparisons:
            pairs = list(zip(runs[variant], runs[base], strict=True))
            cells = (spread([ours[column] / theirs[column] for ours, theirs in pairs]) for column in columns)
            print(f"| {variant} / {base} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
