"""Reduces a device's samples to means and a short series."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.summary.model import Metrics

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column, DeviceSamples

_SLICES = 160
# NVML's other bits (idle, application clocks, sync boost, display) are settings and not slowdowns.
_THROTTLE_BITS = {0x4: "power cap", 0x8: "hardware slowdown", 0x60: "temperature", 0x80: "power brake"}


def summarise_samples(devices: list[DeviceSamples]) -> list[Metrics]:
    return [_summarise(samples) for samples in devices if samples.columns]


def _summarise(samples: DeviceSamples) -> Metrics:
    columns = dict(samples.columns)
    start = min(int(times.min()) for times, _ in columns.values())
    end = max(int(times.max()) for times, _ in columns.values())
    count = max(len(times) for times, _ in columns.values())
    throttled, reasons = None, []
    if "throttle_reasons" in columns:
        masks = columns.pop("throttle_reasons")[1].astype(np.int64)
        throttled = round(100 * float(np.mean(masks & sum(_THROTTLE_BITS) != 0)), 2)
        reasons = [reason for bits, reason in _THROTTLE_BITS.items() if (masks & bits).any()]
    return Metrics(
        samples.device,
        samples.source,
        samples.pci,
        sample_count=count,
        means={name: round(float(values.mean()), 3) for name, (_, values) in columns.items()},
        peak_clock_mhz=float(columns["sm_clock_mhz"][1].max()) if "sm_clock_mhz" in columns else None,
        throttled_pct=throttled,
        throttle_reasons=reasons,
        start_ns=start,
        end_ns=end,
        series={
            name: _slice_means((times - start) / (end - start + 1), values, min(count, _SLICES))
            for name, (times, values) in columns.items()
        },
    )


def _slice_means(position: Column, values: Column, slices: int) -> list[float | None]:
    index = (position * slices).astype(int).clip(max=slices - 1)
    totals, counts = np.bincount(index, values, slices).tolist(), np.bincount(index, None, slices).tolist()
    return [round(total / count, 1) if count else None for total, count in zip(totals, counts, strict=True)]
