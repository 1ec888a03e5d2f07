"""How long a hang's diagnosis takes for 1,024 and 16,384 ranks. It needs 2 GB in the temporary folder.

A simulated job with 8 stages and 8 tensor shards has one rank stuck. Its evidence is laid out as the nodes
leave it, and also as Flight Recorder dumps.
"""

from __future__ import annotations

import gc
import json
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from report_measure import check

from torchx_prof import json_lines, load_report
from torchx_prof.analysis.hang.diagnose import diagnose
from torchx_prof.rundir import claim, pulse, stack_answers, stack_request
from torchx_prof.rundir.evidence import Answer, RankEvidence, Thread
from torchx_prof.rundir.folder import Attempt, RunDir
from torchx_prof.rundir.hangs import Hang
from torchx_prof.rundir.manifest import new_manifest
from torchx_prof.rundir.pulse import NodePulse, RankPulse
from torchx_prof.traces.flight_recorder import reduce_dumps

sys.path.append(str(Path(__file__).parent.parent))
from tests.analysis.simulated_hang import SimulatedHang

SIZES = (1024, 16_384)
CULPRIT = 777
FRAMES = [f"megatron/core/pipeline_parallel/schedules.py:{line} in forward_step" for line in range(30)]
# For 16 times the ranks. Each dump lists every rank of the job, so those grow faster.
MOST_GROWTH = 24


def lay_out(folder: Path, size: int) -> Attempt:
    job = SimulatedHang(8, size // 64, 8, {CULPRIT: ("host", 0.7)})
    claim.claim(run := RunDir(folder / "run"), new_manifest("id", "hung", size, {}, {}))
    (watch := run.attempt(0).watch).mkdir(parents=True)
    (folder / "dumps").mkdir()
    for first in range(0, size, 8):
        host, answers = f"node{first // 8}", b""
        for rank in range(first, first + 8):
            dump = job.dump(rank)
            (folder / "dumps" / f"trace_{rank}").write_bytes(pickle.dumps(dump, 2))
            evidence = RankEvidence(rank, "running", host, time_ns=1, step=9, may_wait=rank != CULPRIT)
            evidence.source = f"train.py:{job.done[rank] % 2 + 2 * evidence.may_wait} in main"
            evidence.stack, evidence.record = [*FRAMES, evidence.source], reduce_dumps([dump], rank)
            evidence.threads = [Thread(name, FRAMES[:6]) for name in ("pin_memory", "feeder", "logger")]
            answers += json_lines.encode(**vars(Answer(1, rank, [evidence])))
        ranks = [RankPulse(rank, answered=1) for rank in range(first, first + 8)]
        (watch / f"{host}{pulse.SUFFIX}").write_bytes(NodePulse(host, 1, ranks).to_line())
        (watch / f"{host}{stack_request.SUFFIX}").write_bytes(answers)
    return run.attempt(0)


def timed(title: str, work: Callable[[], Hang | None]) -> float:
    began = time.perf_counter()
    hang = work()
    seconds = time.perf_counter() - began
    if hang is not None and hang.ranks != [CULPRIT]:
        sys.exit(f"wrong verdict: {hang.text}")
    print(f"  {title}: {seconds:.2f} s" + (f", {len(hang.groups)} groups" if hang else ""))
    return seconds


def measure(size: int) -> float:
    print(f"{size:,} ranks")
    with tempfile.TemporaryDirectory() as name:
        attempt = lay_out(Path(name), size)

        def parse() -> None:
            for path in pulse.files_in(attempt.watch, stack_request.SUFFIX):
                list(map(json.loads, path.read_bytes().splitlines()))

        floor_s = timed("parsing the answers' JSON alone", parse)
        seconds = timed("gathering and diagnosing", lambda: diagnose(stack_answers.gather(attempt, 1)))
        print(f"  which is {seconds / floor_s:.1f} times the parsing")
        timed("report on the dumps", lambda: load_report(Path(name) / "dumps").hang)
    return seconds


def main() -> int:
    # As the hang watch and the commands do.
    gc.disable()
    small, large = map(measure, SIZES)
    return 0 if check("growth of the time", large / small, most=MOST_GROWTH) else 1


if __name__ == "__main__":
    sys.exit(main())
