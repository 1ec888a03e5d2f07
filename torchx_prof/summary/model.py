"""What is kept of one process in one window. Nodes store it, and the job's report is merged from it."""

from __future__ import annotations

from msgspec import Struct

TABLES = ("kernels", "operators", "ranges", "cuda_calls", "copies", "graphs")


class Average(Struct, gc=False):
    name: str
    count: int
    total_ns: int
    mean_ns: int
    min_ns: int
    max_ns: int
    per_step_ns: int | None  # the median over steps; None without step marks
    self_ns: int | None = None
    gpu_ns: int | None = None  # the GPU work launched inside


class StepSpan(Struct, gc=False):
    step: int | None  # a trace without marks has one unnumbered step, which covers all of it
    start_ns: int
    duration_ns: int


class StepCost(Struct, gc=False):
    """Where one step's time went on one device. The first four add up to its duration."""

    compute_ns: int = 0
    exposed_comm_ns: int = 0
    exposed_memory_ns: int = 0
    idle_ns: int = 0
    kernel_count: int = 0
    # Parts of the idle time, by cause.
    input_ns: int = 0
    sync_gap_ns: int = 0
    launch_gap_ns: int = 0
    host_gap_ns: int = 0
    sync_count: int = 0
    pageable_count: int = 0
    pageable_ns: int = 0


class Totals(Struct):
    kernel_count: int = 0
    kernel_sum_ns: int = 0
    span_ns: int = 0
    compute_ns: int = 0
    comm_ns: int = 0
    exposed_comm_ns: int = 0
    exposed_memory_ns: int = 0
    idle_ns: int = 0


class Device(Struct):
    device: int | None  # None stands in where a process used no GPU
    totals: Totals
    costs: list[StepCost]  # one per step
    averages: dict[str, list[Average]]
    pci: str | None = None


class Collectives(Struct):
    """The calls of one operation in one process group and step, in launch order."""

    step_index: int
    group: str  # empty where the trace does not say
    operation: str
    start_ns: list[int]
    duration_ns: list[int]


class Sketch(Struct):
    """One step, coarse enough to draw for a thousand ranks."""

    step_index: int
    busy: dict[str, str]  # per kind of GPU work, a digit from 0 to 9 for each slice of the step
    ranges: list[tuple[str, int, int, int]]  # name, offset, duration, depth


class Metrics(Struct):
    device: int
    source: str
    pci: str | None
    sample_count: int
    means: dict[str, float]
    peak_clock_mhz: float | None
    throttled_pct: float | None
    throttle_reasons: list[str]
    start_ns: int  # Unix time
    end_ns: int
    series: dict[str, list[float | None]]  # means of equal slices of that time


class WindowSummary(Struct, kw_only=True, eq=False):
    """Can be a dictionary's key. Two ranks' windows are different ones even if all their figures agree."""

    source: str
    pid: int
    rank: int | None  # as the trace states it
    world_size: int | None
    host: str | None
    origin_ns: int  # the host's Unix time at time 0
    event_count: int
    # Which of the job's windows this is, and why it was recorded. Whoever loads the summary sets them.
    index: int = 0
    origin: str = "planned"
    first_ns: int = 0  # when its first event starts
    dropped_events: int = 0
    repaired_events: int = 0
    unclosed_ranges: int = 0
    cut_short: str | None = None
    steps: list[StepSpan] = []
    devices: list[Device] = []
    averages: dict[str, list[Average]] = {}
    collectives: list[Collectives] = []
    # Time per step inside each of the longest ranges, and outside any range just before it.
    range_ns: dict[str, list[int]] = {}
    before_range_ns: dict[str, list[int]] = {}
    input_range: str | None = None
    sketch: Sketch | None = None
    metrics: list[Metrics] = []

    @property
    def main_device(self) -> Device:
        return max(self.devices, key=lambda device: device.totals.compute_ns)
