"""The process's memory and its wait for a CPU. Nothing here waits for a GPU, or initialises one."""

from __future__ import annotations

import os
import threading

from torchx_prof.agent import gpu
from torchx_prof.rundir.step_log import Reading

_PAGE = os.sysconf("SC_PAGE_SIZE")


def take(step: int, elapsed_ns: int) -> Reading:
    """On the training thread."""
    resident, shared = _numbers("/proc/self/statm", 3)[1:]
    reading = Reading(
        step,
        elapsed_ns // 1000,
        cpu_wait_ns(threading.get_native_id()) // 1000,
        resident * _PAGE,
        (resident - shared) * _PAGE,
    )
    if gpu.in_use():
        reading.gpu_allocated, reading.gpu_reserved, reading.gpu_total = _fullest_gpu()
    return reading


def cpu_wait_ns(native_id: int) -> int:
    """How long the thread has been ready to run with no CPU free. 0 where the kernel does not count it."""
    return _numbers(f"/proc/self/task/{native_id}/schedstat", 2)[1]


def _numbers(path: str, count: int) -> list[int]:
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return [*map(int, os.read(file, 256).split()), *[0] * count][:count]
        finally:
            os.close(file)
    except OSError:
        return [0] * count


def _fullest_gpu() -> tuple[int, int, int]:
    try:
        found = map(gpu.allocator_figures, gpu.used_devices())
        return max((each.allocated_bytes, each.reserved_bytes, each.total_bytes) for each in found)
    except (RuntimeError, KeyError, AssertionError, ValueError):
        return 0, 0, 0
