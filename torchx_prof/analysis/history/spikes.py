"""Which of a run's pauses are `spikes`. Evaluation, checkpoints now and then, and jitter are not."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchx_prof.analysis.findings.finding import Evidence, Finding
from torchx_prof.analysis.history.model import History
from torchx_prof.analysis.history.pauses import EVALUATION, PauseGroup
from torchx_prof.analysis.units import duration, number_list, percent, plural

_MOST_FINDINGS = 4
_LISTED_STEPS = 200
# Recurring pauses count from this share of the run: with a cause in the program, and without.
_SHARE, _UNEXPLAINED_SHARE = 0.02, 0.1
# One that comes at no fixed period must add this much, and this many usual steps. Jitter does neither.
_LARGE_US, _LARGE_STEPS = 100_000, 2
# Pauses in one phase need not be large, if they take this share.
_PHASE_SHARE = 0.05
# A single stall counts from this long, and this many usual steps.
_STALL_US, _UNEXPLAINED_STALL_US, _STALL_STEPS = 1e6, 3e6, 5
# What a program does by design counts only if it is this frequent, or takes this long in all and this share.
_FREQUENT_STEPS, _ROUTINE_US, _ROUTINE_SHARE = 20, 30e6, 0.1
_SAVES = re.compile(r" in \w*(checkpoint|ckpt|save)\w*$")
_UNEXPLAINED = "Record some with `torchx-prof capture --count N`, and check the network and the GPUs."


def spike_findings(history: History, groups: list[PauseGroup]) -> Iterator[Finding]:
    spikes = [found for group in groups if (found := _worth_telling(history, group)) is not None]
    for group in spikes[:_MOST_FINDINGS]:
        yield _finding(history, group)


def _worth_telling(history: History, group: PauseGroup) -> PauseGroup | None:
    """The group, or only its stalls."""
    cause, share = group.cause, group.total_us / history.total_us
    explained = bool(cause.phase or cause.source)
    if cause.phase == EVALUATION.phase:
        return None
    on_all_ranks = len(group.ranks) == len(history.ranks) > 1 and cause.source and not cause.phase
    repeats_by_design = group.count > 1 and (on_all_ranks or _SAVES.search(cause.source or ""))
    if cause.phase == "checkpoint" or repeats_by_design:
        gap = (group.pauses[-1].step - group.pauses[0].step) / max(group.count - 1, 1)
        costly = group.total_us >= _ROUTINE_US and share >= _ROUTINE_SHARE
        if costly or (gap < _FREQUENT_STEPS and _recurs(group, share, explained)):
            return group
        if cause.phase == "checkpoint" or group.period or group.count == 2:
            return None
    # A host that runs ahead of its GPU catches up whenever it logs a result, and loses nothing by it.
    elif _recurs(group, share, explained) and (explained or not (history.has_gpu and group.period)):
        return group
    least_us = _STALL_US if explained else _UNEXPLAINED_STALL_US
    stalls = [p for p in group.pauses if p.excess_us >= max(least_us, _STALL_STEPS * p.usual_us)]
    return PauseGroup(stalls) if stalls and not (group.period and len(stalls) == len(group.pauses)) else None


def _recurs(group: PauseGroup, share: float, explained: bool) -> bool:
    if group.count < 3 or share < (_SHARE if explained else _UNEXPLAINED_SHARE):
        return False
    large = group.excess_us >= max(_LARGE_US, _LARGE_STEPS * group.usual_us)
    return (
        large or bool(group.period and group.count >= 5) or bool(group.cause.phase and share >= _PHASE_SHARE)
    )


def _finding(history: History, group: PauseGroup) -> Finding:
    steps = [pause.step for pause in group.pauses]
    if group.count == 1:
        which = f"step {steps[0]} takes"
    elif group.period:
        which = f"one step in {group.period} ({_series(group)}) takes"
    elif group.count > len(steps):
        which = f"{plural(group.count, 'step')}, such as {number_list('step', steps[:4])}, take"
    else:
        which = f"{number_list('step', steps)} take"
    amount = duration(group.excess_us * 1000)
    if group.longest_us > 2 * group.excess_us:
        amount += f" (up to {duration(group.longest_us * 1000)})"
    text = f"Spikes: {which} {amount} longer than the usual {duration(group.usual_us * 1000)}"
    if who := history.who(group.ranks):
        text += f", on {who}" if who == "all ranks" else f", because of {who}"
    if group.cause.words:
        text += f", {group.cause.words}"
    elif len(history.ranks) > 1:
        text += ", with no rank seen at work of its own"
    share = percent(group.total_us, history.total_us)
    text += f". That is {'under 1%' if share == '0%' else share} of the run."
    lost = int(group.total_us * 1000 / history.timed_steps)
    evidence: dict[str, Evidence] = {
        "step_ns": int(group.usual_us * 1000),
        "steps": steps[:_LISTED_STEPS],
        "longest_excess_ns": group.longest_us * 1000,
        "count": group.count,
        "every_steps": group.period,
        "share_pct": round(100 * group.total_us / history.total_us, 2),
    }
    assumes = "those steps take the usual time; the saving is in the mean step"
    hint = group.cause.advice or _UNEXPLAINED
    return Finding("spikes", text, hint, lost, group.ranks, evidence, lost, assumes, group.cause.where)


def _series(group: PauseGroup) -> str:
    if group.count > len(group.pauses):
        return f"{group.count:,} times, as in step {group.pauses[0].step}"
    return f"{group.count:,} times, from step {group.pauses[0].step} to {group.pauses[-1].step}"
