"""Gets the program's keeper running under nsys, giving up as little as nsys demands."""

from __future__ import annotations

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from torchx_prof.errors import RunFailed
from torchx_prof.host.children import ChildProcesses
from torchx_prof.host.processes import shielding
from torchx_prof.host.scratch import Scratch
from torchx_prof.node.metrics.gpu_metrics import GpuMetrics
from torchx_prof.node.program import Program
from torchx_prof.node.record import RankRecord
from torchx_prof.node.task import Task
from torchx_prof.nsys import fit as nsys_fit
from torchx_prof.nsys.program import find_nsys
from torchx_prof.nsys.session import NsysSession
from torchx_prof.options.table import OPTIONS
from torchx_prof.plan.nsys_flags import METRICS, RANGE_END, Flags, nsys_flags, traces_cuda, without_metrics

_ABOUT_COUNTERS = r"(?i)gpu.metrics|under profiling|NVGPUCTRPERM"
_ABOUT_TMP = r"(create|write) CUDA config file"


class Started(NamedTuple):
    session: NsysSession
    variables: dict[str, str]
    traces_cuda: bool
    range_end: str | None


def start_nsys(
    task: Task,
    scratch: Scratch,
    children: ChildProcesses,
    program: Program,
    metrics: GpuMetrics | None,
    record: RankRecord,
) -> Started:
    nsys = find_nsys(shutil.which(task.nsys, path=task.env.get("PATH")) or task.nsys)
    if nsys is None:
        raise RunFailed(
            f"{task.nsys} was not found on {record.status.host}; load its module, give its path as `nsys`, "
            "or use backend=torch"
        )
    with shielding():
        known = nsys_fit.known_flags(nsys, scratch.shared)
        flags = _with_devices(task.nsys_flags, nsys, known, metrics, scratch.path)
    session = NsysSession(nsys, scratch.path / "nsys", children, task.env)
    while True:
        fitted = nsys_fit.fit(flags, known, task.profile)
        try:
            variables = session.launch(fitted, program)
            break
        except RunFailed as error:
            flags = _ask_for_less(task, flags, str(error), metrics, record)
    if metrics is not None and METRICS in flags:
        metrics.counters_granted()
    if task.speaks_for_job and (names := nsys_fit.exposed_credentials(fitted, task.env)):
        record.warn(
            f"the .nsys-rep files will hold the whole environment, with {', '.join(names)}; "
            "unset them, or share the summaries and report.html alone"
        )
    return Started(session, variables, traces_cuda(flags), fitted.get(RANGE_END))


def _with_devices(
    flags: Flags, nsys: str, known: set[str], metrics: GpuMetrics | None, tmpdir: Path
) -> Flags:
    if metrics is not None and METRICS in flags:
        try:
            return flags | {METRICS: nsys_fit.metrics_devices(nsys, known, metrics.addresses(), tmpdir)}
        except RunFailed as error:
            metrics.counters_refused(str(error))
    return without_metrics(flags)


def _ask_for_less(
    task: Task, flags: Flags, said: str, metrics: GpuMetrics | None, record: RankRecord
) -> Flags:
    if re.search(_ABOUT_TMP, said):
        raise RunFailed(
            "nsys cannot write its CUDA config to /tmp, where it goes whatever TMPDIR is; make /tmp "
            f"writable and give it room, or use backend=torch (nsys: {said})"
        )
    defaults = task.profile.replace(nsys_args=[], trace=OPTIONS["trace"].default)
    plain = nsys_flags(defaults, metrics=False)
    unusual = without_metrics(flags) != plain
    if metrics is not None and METRICS in flags and (not unusual or re.search(_ABOUT_COUNTERS, said)):
        metrics.counters_refused(nsys_fit.counter_refusal(said) or f"nsys refused them: {said}")
        return without_metrics(flags)
    if unusual and not task.profile.strict:
        record.warn(
            f"nsys refused the options, so `nsys_args` and `trace` are left at their defaults: {said}"
        )
        ours = nsys_flags(defaults, metrics=True) | {METRICS: flags.get(METRICS)}
        return ours if METRICS in flags else plain
    raise RunFailed(f"nsys cannot start: {said}")
