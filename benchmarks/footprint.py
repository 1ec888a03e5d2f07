"""What the launcher itself costs: a rank's start, the supervisor's memory, imports, and planning."""

import compileall
import contextlib
import io
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from torchx.runner import get_runner

import torchx_prof
from torchx_prof import Profile, components
from torchx_prof.host import processes
from torchx_prof.nsys.fit import fit, known_flags
from torchx_prof.nsys.program import ask, find_nsys
from torchx_prof.plan.nsys_flags import nsys_flags, spell

ROUNDS = 15
# Says that it has started, and waits to be looked at.
PROGRAM = [sys.executable, "-c", "import time; print('started', flush=True); time.sleep(0.3)"]


def dry_run(scheduler: str, *command: str, **options: str) -> object:
    with get_runner() as runner, contextlib.redirect_stderr(io.StringIO()):
        return runner.dryrun(components.component(*command, **options), scheduler).request


def supervised(folder: str, ranks: str) -> tuple[list[str], dict[str, str]]:
    request = dry_run("local_cwd", *PROGRAM, j="1x1", ranks=ranks, out=tempfile.mkdtemp(dir=folder))
    ((params,),) = request.role_params.values()
    return params.args, {**os.environ, **params.env}


def start(command: list[str], env: dict[str, str] | None = None) -> tuple[float, float]:
    """Seconds until the program runs, and the MB that our resident processes hold by then."""
    began = time.perf_counter()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        while b"started\n" not in (line := process.stdout.readline()):
            assert line, "the program never started"
        seconds = time.perf_counter() - began
        held = sum(map(resident_mb, processes.descendants()))
        process.stdout.read()
    return seconds, held


def resident_mb(pid: int) -> float:
    with contextlib.suppress(OSError):
        ours = re.search(rb"\0node\.(planned|keeper)\0", Path(f"/proc/{pid}/cmdline").read_bytes())
        if ours and processes.name_of(pid).startswith("python"):
            return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    return 0.0


def timed(action: Callable[[], object]) -> tuple[float, float]:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began, 0.0


def python(*words: str) -> tuple[float, float]:
    return timed(lambda: subprocess.run([sys.executable, *words], capture_output=True, check=True))


def main() -> None:
    nsys = find_nsys() or sys.exit("nsys was not found; run scripts/get-nsys.sh")
    # As pip does on installing. A checkout may have no bytecode.
    compileall.compile_dir(Path(torchx_prof.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        flags = fit(nsys_flags(Profile(), metrics=False), known_flags(nsys, Path(folder)), Profile())
        by_hand = [nsys, "profile", *spell(flags | {"output": f"{folder}/report"})]
        cases: dict[str, Callable[[], tuple[float, float]]] = {
            "program alone": lambda: start(PROGRAM),
            "rank that is not profiled": lambda: start(*supervised(folder, "")),
            "program under nsys by hand": lambda: start([*by_hand, *PROGRAM]),
            "the same through `env`": lambda: start([*by_hand, "env", *PROGRAM]),
            "one probe of nsys": lambda: timed(lambda: ask(nsys, "profile", "--help", timeout=None)),
            "profiled rank, probe included": lambda: start(*supervised(folder, "all")),
            "python -c pass": lambda: python("-c", "pass"),
            "import torchx_prof": lambda: python("-c", "import torchx_prof"),
            "torchx-prof --help": lambda: python("-m", "torchx_prof", "--help"),
        }
        rounds = [{name: case() for name, case in cases.items()} for _ in range(ROUNDS)]
    print("| | ms | quartiles | MB held |\n|---|---|---|---|")
    for name in cases:
        held = max(each[name][1] for each in rounds)
        print(
            f"| {name} | {quartiles([each[name][0] for each in rounds])} | {f'{held:.1f}' if held else ''} |"
        )
    ours = [each["profiled rank, probe included"][0] - each["one probe of nsys"][0] for each in rounds]
    for base in ("program under nsys by hand", "the same through `env`"):
        added = [seconds - each[base][0] for seconds, each in zip(ours, rounds, strict=True)]
        print(f"| profiled rank, less the probe and {base} | {quartiles(added)} | |")
    # So that torchx asks no Slurm about its partitions.
    os.environ["PATH"] = ""
    for shape in ("2x8", "1024x8"):
        seconds = [timed(lambda j=shape: dry_run("slurm", script="a.py", j=j, gpu="8"))[0] for _ in range(3)]
        print(f"| planning {shape} | {quartiles(seconds)} | |")


def quartiles(seconds: list[float]) -> str:
    low, middle, high = (1000 * value for value in statistics.quantiles(seconds, n=4, method="inclusive"))
    return f"{middle:.0f} | {low:.0f} to {high:.0f}"


if __name__ == "__main__":
    main()
