"""Takes the moments of tensors where they are, and fetches the results in one go."""

from __future__ import annotations

import collections
import math
import sys
from typing import Any

from torchx_prof.agent import gpu
from torchx_prof.rundir.tensor_stats import Key, Moments, moments_from

# Sums are taken in double precision. Piece by piece, that needs about 200 MB however large the tensor.
_PIECE = 2**22
_MOST_PENDING = 20_000


class MomentStore:
    def __init__(self) -> None:
        self._torch: Any = sys.modules["torch"]
        self._pending: collections.deque[tuple[Key, Any]] = collections.deque()
        self._merged: dict[Key, Moments] = {}

    def add(self, key: Key, tensor: Any) -> None:
        """Does not wait for the GPU."""
        torch = self._torch
        with torch.no_grad():
            # A DTensor's own shard: anything more would take a collective.
            tensor = getattr(tensor, "_local_tensor", tensor)
            # Selective checkpointing, for one, counts the operators that it sees.
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                if self._readable(tensor):
                    for piece in tensor.detach().reshape(-1).split(_PIECE):
                        self._pending.append((key, self._measure(piece.double())))

    def relieve(self) -> None:
        """Keeps a long window from piling up results on the GPU."""
        if len(self._pending) > _MOST_PENDING:
            gpu.drain(patient=True)
            self.fetch()

    def fetch(self) -> dict[Key, Moments]:
        by_device = collections.defaultdict(list)
        while self._pending:
            key, numbers = self._pending.popleft()
            self._merged.setdefault(key, Moments())
            by_device[numbers.device].append((key, numbers))
        for pairs in by_device.values():
            rows = self._torch.stack([numbers for _, numbers in pairs]).tolist()
            for (key, _), row in zip(pairs, rows, strict=True):
                self._merged[key] = self._merged[key].merged(moments_from(row))
        return self._merged

    def _readable(self, tensor: Any) -> bool:
        torch = self._torch
        return (
            type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
            and tensor.is_floating_point()
            and tensor.layout == torch.strided
            and not (tensor.is_meta or tensor.is_nested)
            and tensor.numel() > 0
            # FSDP frees the storage under a parameter and keeps its shape.
            and tensor.untyped_storage().nbytes() > 0
        )

    def _measure(self, values: Any) -> Any:
        finite = values.isfinite()
        count = finite.sum(dtype=values.dtype)
        kept = values.where(finite, 0.0)
        mean = kept.sum() / count
        numbers = (
            count,
            values.numel() - count,
            values.where(finite, math.inf).min(),
            values.where(finite, -math.inf).max(),
            mean,
            (kept - mean).where(finite, 0.0).square_().sum(),
            kept.abs_().sum(),
        )
        return self._torch.stack(numbers)
