"""Says in words what became of a window and of a rank."""

from __future__ import annotations

from torchx_prof.node.windows import AgentLog, Window
from torchx_prof.options.profile import Profile
from torchx_prof.rundir.status import RankStatus, Status, WindowStatus

_NEVER_STARTED = "the program never called cudaProfilerStart; give steps like 10:15"


def why_never_opened(profile: Profile, index: int, log: AgentLog) -> str:
    if log.fault:
        return f"a fault turned profiling off: {log.fault}"
    if index in log.windows and (cut := log.windows[index].cut):
        return cut
    if profile.steps == "api":
        return _NEVER_STARTED
    if not log.loaded:
        return (
            "no step was ever seen, since no Python process used torch with the agent loaded; it needs "
            "Python 3.10 or newer, without -I, -E or -S, and with PYTHONPATH kept; a program without "
            "torch can call torchx_prof.step()"
        )
    if not log.steps_seen:
        return "no step was ever seen; where there is no optimizer, call torchx_prof.step() after each step"
    return f"the window {profile.steps.split(',')[index]} was never reached: {steps_seen(log.steps_seen)}"


def why_no_report(profile: Profile, window: Window, nsys_death: str | None, nsys_said: str) -> str:
    if nsys_death:
        return nsys_death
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
    if not rank.windows:
        where = "is being recorded or saved" if recording else "has not been reached yet"
        return "missing", f"its first window {where}: {steps_seen(rank.steps_seen)}"
    status, reason = judge(rank.windows)
    if reason and rank.ending and rank.ending not in reason:
        # The agent knows that the program is ending, but not how.
        known, vague, _ = reason.rpartition("the program ended")
        reason = known + rank.ending if vague else f"{reason}; {rank.ending}"
    return status, reason


def merge(earlier: WindowStatus, later: WindowStatus) -> WindowStatus:
    """A launcher's processes may each bring their own files for one window."""
    status, reason = judge([earlier, later])
    steps = sorted({*earlier.steps, *later.steps})
    events = (earlier.events or 0) + (later.events or 0)
    return WindowStatus(earlier.index, status, reason, steps, events, earlier.files + later.files)
