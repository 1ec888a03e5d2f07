"""Reads a command's shell scripts for a hint that they start ranks of their own.

The nodes tell a launcher by what it does, but by then the job's shape is fixed.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator

from torchx_prof.plan import commands

_READ_BYTES = 2**16


def launcher_scripts(words: Iterable[str]) -> Iterator[str]:
    for script in (word for word in dict.fromkeys(words) if word.endswith(".sh") and os.path.isfile(word)):
        with contextlib.suppress(OSError), open(script, errors="replace") as file:
            lines = [line for line in file.readlines(_READ_BYTES) if not line.lstrip().startswith("#")]
            if commands.runs_launcher(["sh", "-c", "".join(lines)]):
                yield script
