"""What NCCL's NVTX ranges and their payloads say about the kernels that they launch."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchx_prof.traces.communication import known_operation, nccl_launches
from torchx_prof.traces.model import NONE, Communication, Numbering, Trace

if TYPE_CHECKING:
    from collections.abc import Iterator

# PyTorch's own range, which `emit_nvtx` records. NCCL sees only the sends and receives inside it.
_ALL_TO_ALL = "nccl:all_to_all"
_GROUP_START, _GROUP_END = "ncclGroupStart", "ncclGroupEnd"
_CALL = re.compile(
    r"nccl(AllReduce|AllGather|ReduceScatter|All[tT]oAllv?|Broadcast|Bcast|Reduce|Send|Recv|Gather|Scatter)"
)
_SIZED_PER_MEMBER = ("allgather", "reducescatter", "alltoall", "gather", "scatter")
_ID, _BYTES, _PEER, _SIZE = "NCCL communicator ID", "Message size [bytes]", "Peer rank", "No. of ranks"


class NcclRange(NamedTuple):
    start: int
    end: int
    thread: int
    name: str
    payload: str | None  # JSON


def is_nccl_range(name: str) -> bool:
    return name.startswith("nccl")


def describe_kernels(trace: Trace, ranges: list[NcclRange]) -> None:
    """Fills `trace.collectives`, and the kernels' indices into it. `ranges` are the process's own."""
    payloads = {text: _numbers(text) for text in {each.payload for each in ranges}}
    sizes = {found[_ID]: found[_SIZE] for found in payloads.values() if _ID in found and _SIZE in found}
    stated = {
        (name, text): _communication(name, payloads[text], sizes)
        for name, text in {(each.name, each.payload) for each in ranges}
    }
    of_thread = defaultdict(list)
    for each in sorted(ranges, key=lambda each: (each.start, -each.end)):
        of_thread[each.thread].append(each)
    kernels, launch, thread = nccl_launches(trace)
    collectives = Numbering()
    for number, own in of_thread.items():
        rows, times = kernels[thread == number].tolist(), launch[thread == number]
        spans = [(each.start, each.end) for each in own]
        launched = [rows[begin:end] for begin, end in np.searchsorted(times, spans).tolist()]
        for served, calls in _batches(own, launched, stated):
            operations = [known_operation(trace.names[trace.gpu.name[row]]) for row in served]
            for row, share in zip(served, _shares(operations, calls), strict=True):
                trace.gpu.collective[row] = collectives[share] if share else NONE
    trace.collectives = list(collectives)


def _numbers(payload: str | None) -> dict[str, int]:
    # Parsed here, since SQLite's JSON functions round the 64-bit id.
    try:
        found = json.loads(payload or "{}")
    except (ValueError, TypeError, RecursionError):
        return {}
    pairs = found.items() if isinstance(found, dict) else ()
    return {key: value for key, value in pairs if type(value) is int and (key == _ID or 0 <= value < 2**62)}


def _communication(name: str, payload: dict[str, int], sizes: dict[int, int]) -> Communication | None:
    if not (call := _CALL.fullmatch(name)):
        return None
    operation = known_operation(call[1]) or call[1].lower()
    per_member = operation in _SIZED_PER_MEMBER
    return Communication(
        operation,
        group=str(payload.get(_ID, "")),
        size=sizes.get(payload[_ID]) if _ID in payload else None,
        bytes=None if per_member else payload.get(_BYTES),
        bytes_per_member=payload.get(_BYTES) if per_member else None,
        peer_in_group=payload.get(_PEER),
    )


def _batches(
    ranges: list[NcclRange], launched: list[list[int]], stated: dict[Any, Communication | None]
) -> Iterator[tuple[list[int], list[Communication]]]:
    """Kernels, with the calls that they serve. Grouped calls launch when the outermost group ends."""
    waiting: list[Communication] = []
    depth, all_to_all_end = 0, None
    for each, kernels in zip(ranges, launched, strict=True):
        if each.name == _ALL_TO_ALL:
            all_to_all_end = each.end
            yield kernels, [Communication("alltoall")]
        elif each.name == _GROUP_START:
            waiting, depth = waiting if depth else [], depth + 1
        elif each.name == _GROUP_END:
            depth = 0 if kernels else max(depth - 1, 0)
            if kernels and waiting:
                inside = all_to_all_end is not None and each.start < all_to_all_end
                yield kernels, [_as_all_to_all(waiting)] if inside else waiting
            waiting = waiting if depth else []
        elif call := stated[each.name, each.payload]:
            if kernels:
                yield kernels, [call]
                waiting = []
            else:
                waiting.append(call)


def _as_all_to_all(calls: list[Communication]) -> Communication:
    if calls[0].operation == "alltoall":
        return calls[0]
    sent = [call.bytes for call in calls if call.operation == "send" and call.bytes is not None]
    return Communication("alltoall", calls[0].group, size=calls[0].size, bytes=sum(sent) if sent else None)


def _shares(kernels: list[str | None], calls: list[Communication]) -> list[tuple[Communication, ...]]:
    """Each kernel's calls. `kernels` are their operations, by which a batch of several is divided."""
    if len(kernels) == 1:
        return [tuple(calls)]
    counts = Counter(kernels)
    shares = []
    for kernel in kernels:
        runs = ("send", "recv", "alltoall", "gather", "scatter") if kernel == "sendrecv" else (kernel,)
        own = [call for call in calls if call.operation in runs]
        if counts[kernel] > 1 and own:
            # Nothing tells which of these kernels got which call, so they keep only what all calls share.
            operations, groups = {call.operation for call in own}, {call.group for call in own}
            operation = operations.pop() if len(operations) == 1 else "sendrecv"
            own = [Communication(operation, groups.pop() if len(groups) == 1 else "")]
        shares.append(tuple(own))
    return shares
