"""What both readers know of communication: the operations behind libraries' names, and NCCL's kernels."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column, Trace

# The kernels that NCCL's calls launch. Others inside such a call only copy or cast.
_NCCL_KERNEL = re.compile(r"(?:nccl|rccl|msccl)\w*kernel", re.IGNORECASE)

# The first that is found wins: PyTorch's barrier is `all_reduce_barrier`, and `reduce` is in several.
_SPELLINGS = {
    "barrier": "barrier",
    "allreduce": "allreduce",
    "allgather": "allgather",
    "reducescatter": "reducescatter",
    "alltoall": "alltoall",
    "broadcast": "broadcast",
    "bcast": "broadcast",
    "sendrecv": "sendrecv",
    "reduce": "reduce",
    "send": "send",
    "recv": "recv",
}


@functools.lru_cache(maxsize=1024)
def known_operation(name: str) -> str | None:
    """`_all_gather_base`, `ncclAllGather` and `allgather_into_tensor_coalesced` are all `allgather`."""
    plain = name.lower().replace("_", "")
    return next((operation for spelling, operation in _SPELLINGS.items() if spelling in plain), None)


def normal_operation(name: str) -> str:
    return known_operation(name) or name


def nccl_launches(trace: Trace) -> tuple[Column, Column, Column]:
    """The rows of NCCL's kernels in launch order, with the time and thread of each launch."""
    is_nccl = np.array([_NCCL_KERNEL.search(name) is not None for name in trace.names], bool)
    return trace.launches_of(np.flatnonzero(is_nccl[trace.gpu.name]))
