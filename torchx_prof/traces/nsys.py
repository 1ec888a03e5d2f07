"""Reads the SQLite export of an Nsight Systems report."""

from __future__ import annotations

import contextlib
import itertools
import re
import sqlite3
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.traces.database import Database
from torchx_prof.traces.model import (
    NONE,
    PROCESS_LANE,
    DeviceSamples,
    Events,
    GpuEvents,
    GpuKind,
    Numbering,
    Trace,
    Unreadable,
)
from torchx_prof.traces.samples import read_nsys_samples

if TYPE_CHECKING:
    from collections.abc import Callable

    from torchx_prof.traces.model import Column

SCHEMA_MAJOR = 3

_PUSH_POP, _START_END, _DOMAIN_CREATE = 59, 60, 75
_OWN_DOMAIN = "torchx_prof"
_OWN_RANGE = f"{_OWN_DOMAIN}:window"
# A global id packs a process id and a thread id, 24 bits each.
_ID_BITS = 24
_ID_MASK = (1 << _ID_BITS) - 1
_COPY_KINDS = {1: "HtoD", 2: "DtoH", 8: "DtoD", 9: "HtoH", 10: "PtoP", 11: "HtoD", 12: "DtoH", 13: "DtoD"}
_MEMORY_KINDS = {0: "Pageable", 1: "Pinned", 2: "Device", 3: "Array", 4: "Managed", 5: "Device", 6: "Managed"}
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_API_VERSION = re.compile(r"_v\d{4,}$")
# `emit_nvtx` appends numbers to an operator's name. They are removed, so that its calls add up.
_CALL_NUMBERS = re.compile(r", (?:seq|op_id|stashed seq) = \d+.*", re.DOTALL)
_SESSION_SLACK_NS = 10**9
_LONGEST_SESSION_NS = 10**16


def read_nsys(path: Path) -> list[Trace]:
    """One trace per process. A file without events gives one empty trace."""
    try:
        with contextlib.closing(Database(path)) as database:
            _check_schema(database)
            return _Reader(database).traces()
    except (sqlite3.Error, TypeError, OverflowError) as error:
        raise Unreadable(f"the database is damaged or cut short ({error}); export the report again") from None


def _check_schema(database: Database) -> None:
    about = dict(database.rows("META_DATA_EXPORT", "name", "value"))
    about |= dict(database.rows("EXPORT_META_DATA", "name", "value"))
    if not about and not database.columns_of("StringIds"):
        raise Unreadable("it is an SQLite database, but not one that `nsys export` wrote")
    version = str(about.get("EXPORT_SCHEMA_VERSION", ""))
    major = str(about.get("EXPORT_SCHEMA_VERSION_MAJOR", version.partition(".")[0]))
    if major.isdecimal() and int(major) > SCHEMA_MAJOR:
        raise Unreadable(
            f"it has nsys schema {major}, and this release reads {SCHEMA_MAJOR}; upgrade torchx_prof"
        )


class _Reader:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._strings: dict[int, str] = dict(database.rows("StringIds", "id", "value"))
        self._names = Numbering()
        self._has_margins = False

    def traces(self) -> list[Trace]:
        gpu, gpu_process = self._gpu()
        calls, call_process = self._calls()
        ranges, range_process = self._ranges()
        processes = sorted({*_distinct(gpu_process), *_distinct(call_process), *_distinct(range_process)})
        sessions = self._database.rows("TARGET_INFO_SESSION_START_TIME", "utcEpochNs")
        origin = int(sessions[0][0]) if sessions else 0
        hosts = self._database.rows("TARGET_INFO_SYSTEM_ENV", "value", where="name = 'Hostname'")
        environment = self._rank_environment()
        addresses = dict(self._database.rows("TARGET_INFO_GPU", "id", "busLocation"))
        # nsys numbers the host's GPUs in its own way, and CUDA those that each process sees.
        cuda_devices = self._database.rows("TARGET_INFO_CUDA_DEVICE", "pid", "cudaId", "gpuId")
        traces = [
            Trace(
                "nsys",
                pid=process & _ID_MASK,
                names=list(self._names),
                gpu=gpu.take(gpu_process == process),
                calls=calls.take(call_process == process),
                operators=Events.join([]),
                ranges=ranges.take(range_process == process),
                origin_ns=origin,
                rank=next((environment[name] for name in _RANK_VARIABLES if name in environment), None),
                world_size=environment.get("WORLD_SIZE"),
                host=str(hosts[0][0]) if hosts else None,
                has_margins=self._has_margins,
                gpu_addresses={
                    device: addresses[gpu]
                    for pid, device, gpu in cuda_devices
                    if pid == process and addresses.get(gpu)
                },
            )
            for process in processes or [0]
        ]
        traces[0].samples = read_nsys_samples(self._database, origin, addresses)
        numbers = {pci: device for trace in reversed(traces) for device, pci in trace.gpu_addresses.items()}
        if len(set(numbers.values())) == len(numbers):
            _renumber(traces[0].samples, numbers)
        return traces

    def _rank_environment(self) -> dict[str, int]:
        """Only these numbers leave the file: its environment may hold secrets."""
        settings = self._database.rows(
            "META_DATA_CAPTURE", "value", where="name LIKE '%ENVIRONMENT_VARIABLE'"
        )
        settings += self._database.rows("TARGET_INFO_SYSTEM_ENV", "value", where="name = 'DeviceEnvironment'")
        pattern = rf'(?:^|;)({"|".join(_RANK_VARIABLES)}|WORLD_SIZE)="?(\d{{1,9}})"?(?=;|$)'
        found = [pair for (text,) in settings for pair in re.findall(pattern, str(text))]
        return {name: int(value) for name, value in reversed(found)}

    def _string(self, number: int) -> str:
        return str(self._strings.get(number, "(no name)"))

    def _named(self, codes: Column, spell: Callable[[int], str]) -> Column:
        distinct = _distinct(codes)
        numbers = np.array([self._names[spell(code)] for code in distinct], np.int32)
        return numbers[np.searchsorted(distinct, codes)]

    def _gpu(self) -> tuple[GpuEvents, Column]:
        copy_code = "copyKind * 65536 + ifnull(srcKind, 7) * 256 + ifnull(dstKind, 7)"
        sources: list[tuple[str, GpuKind, str, Callable[[int], str]]] = [
            ("KERNEL", GpuKind.KERNEL, "coalesce(demangledName, shortName, -1)", self._string),
            ("GRAPH_TRACE", GpuKind.GRAPH, "graphId", lambda graph: f"CUDA graph {graph}"),
            ("MEMCPY", GpuKind.COPY, copy_code, _copy_name),
            ("MEMSET", GpuKind.MEMSET, "0", lambda _: "Memset (Device)"),
        ]
        tables, processes = [], []
        for table, kind, code, spell in sources:
            start, duration, codes, stream, correlation, device, process = self._database.integers(
                f"CUPTI_ACTIVITY_KIND_{table}",
                *("start", "end - start", code, "streamId", f"ifnull(correlationId, {NONE})", "deviceId"),
                f"ifnull(globalPid, 0) >> {_ID_BITS} & {_ID_MASK}",
                where="end >= start",
            )
            kinds, collectives = np.full(len(start), kind, np.int8), np.full(len(start), NONE, np.int32)
            name = self._named(codes, spell)
            tables.append(
                GpuEvents(start, start + duration, name, stream, correlation, kinds, device, collectives)
            )
            processes.append(process)
        return GpuEvents.join(tables), np.concatenate(processes)

    def _calls(self) -> tuple[Events, Column]:
        start, duration, codes, thread, correlation = self._database.integers(
            "CUPTI_ACTIVITY_KIND_RUNTIME",
            *("start", "end - start", "nameId", "ifnull(globalTid, 0)", f"ifnull(correlationId, {NONE})"),
            where="end >= start",
        )
        name = self._named(codes, lambda code: _API_VERSION.sub("", self._string(code)))
        return Events(start, start + duration, name, thread & _ID_MASK, correlation), _process(thread)

    def _ranges(self) -> tuple[Events, Column]:
        database = self._database
        text = ["text", *({"textId"} & database.columns_of("NVTX_EVENTS"))]
        domains = {
            (thread >> _ID_BITS, domain): self._text(*name)
            for thread, domain, *name in database.rows(
                "NVTX_EVENTS", "globalTid", "domainId", *text, where=f"eventType = {_DOMAIN_CREATE}"
            )
        }
        # The agent's NVTX domain shows that it started this capture, which then has margins.
        self._has_margins = _OWN_DOMAIN in domains.values()
        finished = f"eventType IN ({_PUSH_POP}, {_START_END}) AND {self._has_ended()}"
        rows = []
        numbers: dict[tuple[object, ...], int] = {}
        for start, end, kind, thread, domain, *name in database.rows(
            "NVTX_EVENTS", "start", "end", "eventType", "globalTid", "domainId", *text, where=finished
        ):
            key = (domains.get((thread >> _ID_BITS, domain)), *name)
            if key not in numbers:
                label = _CALL_NUMBERS.sub("", self._text(*name))
                label = f"{key[0]}:{label}" if key[0] else label
                numbers[key] = NONE if label == _OWN_RANGE else self._names[label]
            if numbers[key] != NONE:
                rows.append((start, end, numbers[key], thread, kind))
        start, end, name, thread, kind = np.array(rows, np.int64).reshape(-1, 5).T
        lane = np.where(kind == _START_END, PROCESS_LANE, thread & _ID_MASK)
        return Events(start, end, name, lane, np.full(len(start), NONE)), _process(thread)

    def _has_ended(self) -> str:
        """A range that never ended has no end, the session's end, or a time on the host's own clock."""
        conditions = [f"start > -{_LONGEST_SESSION_NS} AND end BETWEEN start AND {_LONGEST_SESSION_NS}"]
        if sessions := self._database.rows("ANALYSIS_DETAILS", "startTime", "duration"):
            host_start, length = (int(max(column)) for column in zip(*sessions, strict=True))
            conditions.append(f"end != {length} AND end < {max(host_start, length + _SESSION_SLACK_NS)}")
        return " AND ".join(conditions)

    def _text(self, text: object, registered: int | None = None) -> str:
        return str(text) if text is not None else self._string(NONE if registered is None else registered)


def _renumber(devices: list[DeviceSamples], cuda_numbers: dict[str, int]) -> None:
    """Gives sampled GPUs the numbers that the kernels have. One that CUDA did not see keeps a free one."""
    taken = set(cuda_numbers.values())
    for samples in devices:
        if samples.pci in cuda_numbers:
            samples.device = cuda_numbers[samples.pci]
        else:
            samples.device = next(n for n in itertools.count(samples.device) if n not in taken)
            taken.add(samples.device)
    devices.sort(key=lambda samples: samples.device)


def _process(global_thread: Column) -> Column:
    return global_thread >> _ID_BITS & _ID_MASK


def _distinct(values: Column) -> list[int]:
    ordered = np.sort(values)
    return [*ordered[:1].tolist(), *ordered[1:][ordered[1:] != ordered[:-1]].tolist()]


def _copy_name(code: int) -> str:
    """The name that Kineto gives the same copy."""
    source, target = (_MEMORY_KINDS.get(kind, "Unknown") for kind in (code >> 8 & 255, code & 255))
    return f"Memcpy {_COPY_KINDS.get(code >> 16, 'Other')} ({source} -> {target})"
