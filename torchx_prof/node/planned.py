"""The name by which launch lines call this entry point. Queued jobs hold it, so it must stay."""

from torchx_prof.node.entry.planned import main

__all__ = ["main"]
