"""What the name of a kernel, call or range says about it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column

# ncclAllReduceRingLLKernel_…, ncclKernel_…, ncclDevKernel_…, rccl_main_kernel, mscclKernel_…, mangled or not.
COMM_KERNEL = re.compile(r"^(?:void |_Z\d+)?(?:\w+::)*(?:nccl|rccl|msccl)\w*kernel", re.IGNORECASE)
HOST_COLLECTIVE = re.compile(r"^(?:gloo|mpi|ucc):")
# These have one peer, so their length says nothing about the rest of a group.
POINT_TO_POINT = re.compile(r"send|recv", re.IGNORECASE)
BLOCKING_CALL = re.compile(
    r"^(?:cuda|cu|hip)(?:(?:Device|Stream|Event|Ctx)Synchronize|Memcpy(?:[DH]to[DH]|WithStream)?(?:_v2)?$)"
)
PAGEABLE_COPY = re.compile(r"^Memcpy .*Pageable")
INPUT_RANGE = re.compile(
    r"^(?:data|input|batch.generator)$|data.?load|load.?(?:data|batch)|(?:get|next|fetch).?batch",
    re.IGNORECASE,
)
MATRIX_KERNEL = re.compile(
    r"gemm|conv(?!ert)|cutlass|nvjet|cudnn.*(?:grad|fprop|winograd)|^Cijk_", re.IGNORECASE
)
# cuBLAS and cuDNN name their fp32 kernels for the ordinary cores like this.
PLAIN_FP32_KERNEL = re.compile(r"(?<![a-z0-9])sgemm|_scudnn_|_ffma_|simt_sgemm")

_OPERATION = re.compile(
    r"AllReduce|AllGather|ReduceScatter|AllToAll|Broadcast|SendRecv|Reduce", re.IGNORECASE
)


def matching(names: list[str], *patterns: re.Pattern[str] | None) -> Column:
    """For each name, whether any of the patterns is found in it."""
    searches = [pattern.search for pattern in patterns if pattern]
    return np.array([any(search(name) for search in searches) for name in names], bool)


def operation_of(kernel: str) -> str:
    """Without the algorithm and protocol, which may differ between ranks."""
    found = _OPERATION.search(kernel)
    return found[0] if found else kernel.partition("(")[0][:80]
