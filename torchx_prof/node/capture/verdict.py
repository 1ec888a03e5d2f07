"""Says in words what became of a window and of a rank."""

from __future__ import annotations

from torchx_prof.agent.steps.counter import parse_windows
from torchx_prof.node.capture.agent_log import AgentLog, Window
from torchx_prof.options.profile import Profile
from torchx_prof.rundir.status import RankStatus, Status, WindowStatus

# The agent knows that the program is ending, but not how.
_VAGUE_ENDING = "the program ended"
_NEVER_STARTED = "the program never called cudaProfilerStart; give steps like 10:15"


def why_never_opened(
    profile: Profile, index: int, log: AgentLog, stopped_by: str | None, failed: bool
) -> str:
    """`stopped_by` is why the agent was told to open no window, and `failed` is how the program ended."""
    if log.fault:
        return f"a fault turned profiling off: {log.fault}"
    if index in log.windows and (cut := log.windows[index].cut):
        return cut
    if failed and not log.steps_seen:
        return f"{_VAGUE_ENDING} before its first step"
    if profile.steps == "api":
        return _NEVER_STARTED
    if not log.imported and not log.steps_seen:
        return (
            "no step was ever seen, since no Python process used torch with the agent loaded; it needs "
            "Python 3.10 or newer, without -I, -E or -S, and with PYTHONPATH kept; a program without "
            "torch can call torchx_prof.step()"
        )
    if not log.steps_seen:
        return (
            "no step was ever seen; where there is no optimizer, call torchx_prof.step() after each step; "
            "ranks that a script starts through srun or ssh are not followed"
        )
    steps = profile.steps.split(",")[index]
    if stopped_by and log.steps_seen >= parse_windows(profile.steps)[index].start:
        return f"the window {steps} was not opened: {stopped_by}"
    return f"the window {steps} was never reached: {steps_seen(log.steps_seen)}"


def why_no_report(profile: Profile, window: Window, fault: str | None, nsys_said: str) -> str:
    if fault:
        return fault
    if any(kind == "qdstrm" for kind, _, _ in window.files):
        return (
            "nsys's importer is missing or failed (it needs libdw.so.1), so the raw .qdstrm is kept; "
            f"convert it with the same version's QdstrmImporter (nsys: {nsys_said})"
        )
    if profile.steps == "api" and not (window.open_in or window.closing_since):
        return _NEVER_STARTED
    return f"nsys wrote no report ({nsys_said or 'and gave no reason'})"


def steps_seen(count: int) -> str:
    return "1 step was seen" if count == 1 else f"{count} steps were seen"


def judge(windows: list[WindowStatus]) -> tuple[Status, str | None]:
    flawed = [window for window in windows if window.status != "complete"]
    if not flawed:
        return "complete", None
    has_data = any(window.status in ("complete", "partial") for window in windows)
    return "partial" if has_data else flawed[0].status, flawed[0].reason


def judge_rank(rank: RankStatus, recording: bool) -> tuple[Status, str | None]:
    judged = [window for window in rank.windows if window.status != "pending"]
    if not judged:
        where = "is being recorded or saved" if recording else "has not been reached yet"
        return "pending", f"its first window {where}: {steps_seen(rank.steps_seen)}"
    status, reason = judge(judged)
    if reason and rank.ending and rank.ending not in reason:
        vague = _VAGUE_ENDING in reason
        reason = reason.replace(_VAGUE_ENDING, rank.ending, 1) if vague else f"{reason}; {rank.ending}"
    return status, reason


def merge(earlier: WindowStatus, later: WindowStatus) -> WindowStatus:
    """A launcher's processes may each bring their own files for one window."""
    status, reason = (later.status, later.reason) if later.status == "pending" else judge([earlier, later])
    steps = sorted({*earlier.steps, *later.steps})
    events = (earlier.events or 0) + (later.events or 0)
    return WindowStatus(earlier.index, status, reason, steps, events, earlier.files + later.files)
