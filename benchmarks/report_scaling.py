"""How the report's time and memory grow with events and ranks. It needs 1.5 GB in the temporary folder."""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from report_inputs import make_run, repeat_export, repeat_kineto
from report_measure import REPORT, SHARED, Usage, check, side_by_side

from torchx_prof.nsys.program import export_sqlite, find_nsys

# "About ten times" leaves this much for sorting, and for caches that the larger input outgrows.
TENFOLD = 11.5


def in_child(make: Callable[..., None], *args: object) -> None:
    """Keeps this process small: its size is the floor of every child's peak."""
    child = multiprocessing.Process(target=make, args=args)
    child.start()
    child.join()
    if child.exitcode:
        sys.exit(f"{make.__name__} failed")


def tenfold(small: Path, large: Path, repeats: int) -> tuple[bool, Usage]:
    commands = {path.name: [*REPORT, "--json", str(path)] for path in (small, large)}
    less, more = side_by_side(commands, repeats)
    return check("growth of CPU time", more.cpu_s / less.cpu_s, most=TENFOLD), more


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recordings", type=Path, default=SHARED / "recordings")
    parser.add_argument("--nsys", help="default: search")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    nsys, kineto = find_nsys(args.nsys), args.recordings / "torch-straggler"
    if nsys is None or not kineto.is_dir():
        parser.error(f"this needs nsys and {kineto}; give --nsys and --recordings")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print("Kineto, ten times the events")
        small, large = folder / "100-MB.json", folder / "1-GB.json"
        in_child(repeat_kineto, kineto / "rank0.json.gz", small, 10**8)
        in_child(repeat_kineto, kineto / "rank0.json.gz", large, 10 * small.stat().st_size - 10**6)
        print(f"  sizes: {small.stat().st_size / 1e6:,.0f} and {large.stat().st_size / 1e6:,.0f} MB")
        met, usage = tenfold(small, large, args.repeats)
        met &= check("peak MB", usage.peak_mb, most=500)

        print("nsys, ten times the events")
        small, large = folder / "nsys-long.sqlite", folder / "nsys-long-x10.sqlite"
        export_sqlite(nsys, args.recordings / "nsys-long/rank0.nsys-rep", small)
        in_child(repeat_export, small, large, 10)
        met &= tenfold(small, large, args.repeats)[0]

        print("Run folders, eight times the ranks")
        small, large = folder / "128-ranks", folder / "1024-ranks"
        in_child(make_run, kineto, small, 128, 77)
        in_child(make_run, kineto, large, 1024, 777)
        commands = {
            "128 ranks, --json": [*REPORT, "--json", str(small)],
            "1,024 ranks, --json": [*REPORT, "--json", str(large)],
            "1,024 ranks, text and HTML": [*REPORT, "--html", str(folder / "page.html"), str(large)],
        }
        few, many, _ = side_by_side(commands, args.repeats)
        met &= check("growth of CPU time", many.cpu_s / few.cpu_s, most=0.8 * TENFOLD)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
