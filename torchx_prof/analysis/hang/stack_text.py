"""Groups of equal stacks as lines of text, for `stacks`, the report and the page."""

from __future__ import annotations

from collections.abc import Iterator

from torchx_prof.analysis.units import number_list, plural, size
from torchx_prof.rundir.evidence import GpuState
from torchx_prof.rundir.hangs import StackGroup

_GROUPS, _FRAMES, _NATIVE = 4, 8, 4
_STATES = {
    "gil": "native code holds the GIL",
    "stopped": "stopped",
    "ended": "ended",
    "unseen": "no Python stack",
    "silent": "no answer",
}


def stack_lines(groups: list[StackGroup], full: bool) -> Iterator[str]:
    """`full` adds every group, frame, thread, helper and GPU."""
    shown = groups if full else groups[:_GROUPS]
    for group in shown:
        hosts = group.hosts[0] if len(group.hosts) == 1 else plural(len(group.hosts), "host")
        count = f" ({len(group.ranks):,})" if len(group.ranks) > 4 else ""
        facts = [_STATES.get(group.state), group.remark, group.waits_in and f"in {group.waits_in}"]
        said = ", ".join(filter(None, facts)) or ("" if group.stack else "in no call")
        place = f" on {hosts}" if group.hosts else ""
        yield f"{number_list('Rank', group.ranks)}{count}{place}: {said}".rstrip()
        yield from _frames(group.stack, "  ", full)
        yield from (f"  {name}" for name in group.native[0 if full else -_NATIVE :])
        for helper in group.helpers:
            if full or helper.state == "stopped" or (helper.loads and group is groups[0]):
                state = f", {_STATES[helper.state]}" if helper.state in _STATES else ""
                yield f"  {'loader worker' if helper.loads else 'child process'} {helper.pid}{state}:"
                yield from _frames(helper.stack, "    ", full)
        for thread in group.threads if full else ():
            yield f"  thread {thread.name or 'without a name'}:"
            yield from _frames(thread.stack, "    ", full)
        yield from (f"  {_gpu(gpu)}" for gpu in group.gpus if full or gpu.own or not gpu.answers)
    if rest := groups[len(shown) :]:
        ranks = sum(len(group.ranks) for group in rest)
        yield f"... and {plural(ranks, 'more rank')} in {plural(len(rest), 'other place')}; see --full"


def _frames(stack: list[str], indent: str, full: bool) -> Iterator[str]:
    """A long stack loses its middle calls of torch first, since the program's own lines tell more."""
    kept = list(range(len(stack)))
    if not full and len(stack) > _FRAMES:
        kept = [n for n in kept if not stack[n].startswith(("torch/", "<")) or n >= len(stack) - 2][-_FRAMES:]
    for before, position in zip([-1, *kept], kept, strict=False):
        if position > before + 1:
            yield f"{indent}..."
        yield indent + stack[position]


def _gpu(gpu: GpuState) -> str:
    if not gpu.answers:
        return f"GPU {gpu.device}: does not answer NVML"
    figures = [
        gpu.util_pct is not None and f"busy {gpu.util_pct}%",
        gpu.memory_used_bytes is not None and f"{size(gpu.memory_used_bytes)} used",
        gpu.power_w is not None and f"{gpu.power_w} W",
        gpu.sm_clock_mhz is not None and f"{gpu.sm_clock_mhz} MHz",
        gpu.ecc_errors and plural(gpu.ecc_errors, "uncorrected ECC error"),
    ]
    return f"GPU {gpu.device}: {', '.join(figure for figure in figures if isinstance(figure, str))}"
