"""The CUDA allocator's history over a window, as a snapshot for PyTorch's memory viewer."""

from __future__ import annotations

import sys

from torchx_prof.agent import gpu

_MAX_EVENTS = 100_000


class MemoryHistory:
    def __init__(self) -> None:
        self._ours = False

    def start(self) -> None:
        torch = sys.modules["torch"]
        # A history that the program records itself keeps its settings, and goes on afterwards.
        if gpu.in_use() and not getattr(torch._C, "_cuda_isHistoryEnabled", bool)():
            torch.cuda.memory._record_memory_history(stacks="python", max_entries=_MAX_EVENTS)
            self._ours = True

    def save(self, path: str) -> bool:
        """Whether there was anything to save."""
        if not gpu.in_use():
            return False
        sys.modules["torch"].cuda.memory._dump_snapshot(path)
        self.stop()
        return True

    def stop(self) -> None:
        if self._ours:
            self._ours = False
            sys.modules["torch"].cuda.memory._record_memory_history(enabled=None)
