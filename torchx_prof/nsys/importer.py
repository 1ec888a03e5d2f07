"""Makes a report of a raw stream that nsys gave up on.

nsys's importer fails now and then on a sound stream, and nsys tries only once.
"""

from __future__ import annotations

import subprocess
from pathlib import Path
from typing import Literal

_TRIES = 3
_NON_FATAL_ERRORS = 3


def import_stream(stream: Path, report: Path, nsys_folder: Path) -> Literal["whole", "flawed"] | None:
    """`nsys_folder` holds the real nsys. The importer is in a folder beside it, for each kind of host."""
    for importer in sorted(nsys_folder.parent.glob("*/QdstrmImporter")) * _TRIES:
        files = ["--input-file", str(stream), "--output-file", str(report)]
        command = [str(importer), *files, "--force-overwrite"]
        try:
            code = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode
        except OSError:
            continue
        if code in (0, _NON_FATAL_ERRORS) and has_content(report):
            return "flawed" if code else "whole"
    return None


def has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except FileNotFoundError:
        return False
