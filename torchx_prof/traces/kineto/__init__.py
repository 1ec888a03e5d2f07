"""Reads the Chrome trace that torch.profiler writes, plain or gzipped."""

from torchx_prof.traces.kineto.reader import read_kineto

__all__ = ["read_kineto"]
