"""The versions that a training process runs with. Reading them does not initialise CUDA."""

from __future__ import annotations

import contextlib
import sys
from typing import Any


def versions_of(torch: Any) -> dict[str, str]:
    """Those that this build of torch has."""
    versions = {"python": sys.version.split()[0]}
    with contextlib.suppress(Exception):
        versions["torch"] = str(torch.__version__)
        if torch.version.cuda:
            versions["cuda"] = str(torch.version.cuda)
    # It raises in a build without NCCL. In others it only returns a number.
    with contextlib.suppress(Exception):
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions
