"""The flags of `nsys profile`, as the newest nsys spells them. Each node fits them to its own."""

from __future__ import annotations

from torchx_prof.notation import CAPTURE_DOMAIN, CAPTURE_RANGE
from torchx_prof.options.nsys_args import by_name
from torchx_prof.options.profile import Profile

Flags = dict[str, str | None]
METRICS = "gpu-metrics-devices"
RANGE_END = "capture-range-end"
# Any number of windows. Without `async`, nsys holds the reports back until the last window or the job's end.
AT_ONCE, AT_THE_END = "repeat::async", "repeat"


def nsys_flags(profile: Profile, metrics: bool) -> Flags:
    flags: Flags = {"trace": ",".join(profile.trace), "sample": "none", "cpuctxsw": "none"}
    own = by_name(profile.nsys_args)
    kinds = [kind for kind in (own.pop("trace", flags["trace"]) or "").split(",") if kind not in ("", "none")]
    # The window and the step marks are NVTX ranges.
    flags["trace"] = ",".join(dict.fromkeys([*kinds, "nvtx"]))
    if traces_cuda(flags):
        flags |= {"cuda-graph-trace": profile.cuda_graph_trace, "cuda-event-trace": "false"}
    if profile.steps == "api":
        flags |= {"capture-range": "cudaProfilerApi", "capture-range-end": "stop"}
    elif profile.steps != "all":
        flags |= {"capture-range": "nvtx", "nvtx-capture": f"{CAPTURE_RANGE}@{CAPTURE_DOMAIN}"}
        flags[RANGE_END] = AT_ONCE if profile.takes_requests else _planned_only(profile)
    flags |= {"kill": "none", "wait": "primary", "output": "rank%q{RANK}"}
    if metrics:
        # nsys's own 10 kHz makes 2.4 million rows a second on a node with 8 GPUs.
        return flags | {METRICS: "cuda-visible", "gpu-metrics-frequency": "1000"} | own
    return without_metrics(flags | own)


def _planned_only(profile: Profile) -> str:
    return "stop" if profile.window_count == 1 else f"repeat:{profile.window_count}:async"


def without_async(flags: Flags, profile: Profile) -> Flags:
    """For an nsys that lacks the mode. It can take more windows only by holding the planned ones back too."""
    if flags.get(RANGE_END) != AT_ONCE:
        return flags
    wants_more = profile.steps == "none" or (profile.slow_trigger and profile.after != "exit")
    return flags | {RANGE_END: AT_THE_END if wants_more else _planned_only(profile)}


def without_metrics(flags: Flags) -> Flags:
    return {name: value for name, value in flags.items() if not name.startswith("gpu-metrics")}


def traces_cuda(flags: Flags) -> bool:
    return any(kind.startswith("cuda") for kind in (flags.get("trace") or "").split(","))


def spell(flags: Flags) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in flags.items()]
