"""Advice that several findings share, chosen by where the time goes and by what the GPU can do."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchx_prof.analysis.blame.where import Where
    from torchx_prof.summary.model import Device

INPUT = "more DataLoader workers, `pin_memory=True`, or data on a local disk"
_OF_PHASE = {
    "data": f"Try {INPUT}.",
    "checkpoint": "Save less often, or in the background with `torch.distributed.checkpoint.async_save`.",
    "gc": "Call `gc.freeze()` after set-up, or turn collection off and collect on all ranks in one step.",
    "compile": "Find out what recompiles with `TORCH_LOGS=recompiles`, and pad shapes or mark them dynamic.",
}
_ALLOCATION = re.compile(r"Malloc|Free|Alloc|MemCreate|MemMap|HostRegister")
_SYNCHRONISATION = re.compile(r"Synchronize|Memcpy")
# cuBLAS and cuDNN begin their kernels' names with the architecture.
_ARCHITECTURES = {"maxwell_": (5, 0), "pascal_": (6, 0), "volta_": (7, 0), "turing_": (7, 5)}
_NEWER_KERNEL = re.compile(r"^ampere_|sm[89]\d|sm1\d\d|^nvjet|cutlass_80|bf16|tf32", re.IGNORECASE)
_AMD_MODEL = re.compile(r"AMD|Instinct|Radeon|MI\d{2,3}|gfx\d")


def for_place(where: Where) -> str | None:
    """None if nothing is known of the place."""
    if where.phase in _OF_PHASE:
        return _OF_PHASE[where.phase]
    if where.call and _ALLOCATION.search(where.call):
        return (
            "The allocator goes back to the driver. Keep tensor sizes steady, drop `empty_cache()`, or try "
            "`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
        )
    if where.call and not _SYNCHRONISATION.search(where.call):
        return "The time passes inside that one call. See what it waits for with `torchx-prof timeline`."
    if where.source:
        return "Make that line faster, or move its work out of the step."
    if where.operator or where.range:
        return 'Look at the host code there. `torchx_prof.range("name")` splits it further.'
    return None


def generation(device: Device) -> tuple[int, int] | None:
    """NVIDIA's compute capability, as stated or as the kernels' names show it."""
    if device.compute_capability is not None or is_amd(device):
        return device.compute_capability
    names = [row.name for row in device.averages.get("kernels", [])]
    if any(_NEWER_KERNEL.search(name) for name in names):
        return None
    found = [number for prefix, number in _ARCHITECTURES.items() if any(n.startswith(prefix) for n in names)]
    return max(found, default=None)


def is_amd(device: Device) -> bool:
    return bool(_AMD_MODEL.search(device.model or ""))


def half_precision(device: Device) -> str:
    """NVIDIA's GPUs before Ampere have neither bf16 nor TF32."""
    return "fp16" if (generation(device) or (8, 0)) < (8, 0) else "bf16"
