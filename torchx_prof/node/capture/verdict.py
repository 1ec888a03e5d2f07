"""Says in words what became of a window and of a rank."""

from __future__ import annotations

from dataclasses import replace

from torchx_prof.node.capture.agent_log import AgentLog
from torchx_prof.node.capture.state import CaptureState
from torchx_prof.node.capture.window import TrackedWindow
from torchx_prof.options.profile import Profile
from torchx_prof.rundir.status import RankStatus, Status, WindowStatus, steps_seen

_NEVER_STARTED = "the program never called cudaProfilerStart; give steps like 10:15"


def why_never_opened(
    profile: Profile, window: TrackedWindow, state: CaptureState, failed: bool, ending: str | None
) -> str:
    """`failed` is whether the program did, and `ending` how it ended, where the reason is to say that."""
    log = state.agents
    if state.fault:
        return state.fault
    if log.fault:
        return f"a fault turned profiling off: {log.fault}"
    if window.cut:
        return window.cut
    if failed and not log.steps_seen:
        return f"{ending or 'the program ended'} before its first step"
    if profile.steps == "api":
        return _NEVER_STARTED
    if not log.steps_seen:
        return _why_no_step(log)
    if state.interruption and log.first_step + log.steps_seen >= window.steps.start:
        return f"the window {window} was not opened: {state.interruption.reason}"
    since = f", from step {log.first_step} on" if log.first_step else ""
    return f"the window {window} was never reached: {steps_seen(log.steps_seen)}{since}"


def _why_no_step(log: AgentLog) -> str:
    if not log.imported:
        return (
            "no step was ever seen, since no Python process used torch with the agent loaded; it needs "
            "Python 3.10 or newer, without -I, -E or -S, and with PYTHONPATH kept; a program without "
            "torch can call torchx_prof.step()"
        )
    return (
        "no step was ever seen; where there is no optimizer, call torchx_prof.step() after each step; "
        "ranks that a script starts through srun or ssh are not followed"
    )


def judge_without_windows(rank: RankStatus, log: AgentLog, fault: str | None) -> tuple[Status, str | None]:
    """Under `steps=none`, the step log is the profile until a window is saved."""
    if fault:
        return "partial" if rank.steps_seen else "missing", fault
    if rank.steps_seen:
        return "complete", None
    if rank.state == "running":
        return "pending", "its first step has not ended yet"
    return "missing", f"{rank.ending} before its first step" if rank.ending else _why_no_step(log)


def why_no_report(profile: Profile, window: TrackedWindow, has_raw_stream: bool, nsys_said: str) -> str:
    if has_raw_stream:
        return (
            "nsys's importer is missing or failed (it needs libdw.so.1), so the raw .qdstrm is kept; "
            f"convert it with the same version's QdstrmImporter (nsys: {nsys_said})"
        )
    if profile.steps == "api" and not (window.recorders or window.closing_since):
        return _NEVER_STARTED
    return f"nsys wrote no report ({nsys_said or 'and gave no reason'})"


def with_ending(window: TrackedWindow, result: WindowStatus, ending: str | None) -> WindowStatus:
    """A window that the program's exit cut is often saved before the exit code is known."""
    if not (ending and window.cut_by_exit and window.cut and result.reason):
        return result
    return replace(result, reason=result.reason.replace(window.cut, ending, 1))


def judge(windows: list[WindowStatus]) -> tuple[Status, str | None]:
    flawed = [window for window in windows if window.status != "complete"]
    if not flawed:
        return "complete", None
    has_data = any(window.status in ("complete", "partial") for window in windows)
    return "partial" if has_data else flawed[0].status, flawed[0].reason


def judge_rank(rank: RankStatus, windows: list[WindowStatus], recording: bool) -> tuple[Status, str | None]:
    judged = [window for window in windows if window.status != "pending"]
    if not judged:
        where = "is being recorded or saved" if recording else "has not been reached yet"
        return "pending", f"its first window {where}: {steps_seen(rank.steps_seen)}"
    status, reason = judge(judged)
    if reason and rank.ending and rank.ending not in reason:
        reason = f"{reason}; {rank.ending}"
    return status, reason


def merge(earlier: WindowStatus, later: WindowStatus) -> WindowStatus:
    """A launcher's processes may each bring their own files for one window."""
    status, reason = (later.status, later.reason) if later.status == "pending" else judge([earlier, later])
    steps = sorted({*earlier.steps, *later.steps})
    events = (earlier.events or 0) + (later.events or 0)
    return WindowStatus(earlier.index, status, reason, steps, events, earlier.files + later.files)
