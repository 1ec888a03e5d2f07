"""`input_stall`, from the time that usual steps spend in `data`."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from torchx_prof.analysis.findings import advice
from torchx_prof.analysis.findings.finding import Evidence, Finding
from torchx_prof.analysis.history import causes
from torchx_prof.analysis.history.model import History, per_step, phases_per_step
from torchx_prof.analysis.units import duration, percent

# A GPU may work through its queue while the host loads, which the log cannot see.
_SHARE, _SHARE_WITHOUT_GPU = 0.3, 0.2
_LEAST_US = 2000


def input_findings(history: History) -> Iterator[Finding]:
    share = _SHARE if history.has_gpu else _SHARE_WITHOUT_GPU
    waits = {number: phases_per_step(rank.usual)["data"] for number, rank in history.ranks.items()}
    ranks = [n for n, us in waits.items() if us >= max(share * per_step(history.ranks[n].usual), _LEAST_US)]
    if not ranks:
        return
    lost = int(statistics.median(waits[rank] for rank in ranks) * 1000)
    step_ns = int(per_step(history.pacer.usual) * 1000)
    samples = (causes.summed(s.samples for s in history.ranks[rank].log.usual_samples) for rank in ranks)
    cause = causes.commonest(causes.Cause("data", found.phase_lines.get("data")) for found in samples)
    who = history.who(ranks)
    text = f"Input stall: {duration(lost)} a step ({percent(lost, step_ns)}) pass {cause.words}"
    text += f", on {who}." if who else "."
    if history.has_gpu:
        text += " The GPU may still be at work for a part of it, which a window would show."
    evidence: dict[str, Evidence] = {"step_ns": step_ns}
    yield Finding("input_stall", text, f"Try {advice.INPUT}.", lost, ranks, evidence, where=cause.where)
