"""Tells the user's code from libraries by its file, and spells a stack's lines: `train.py:42 in save`."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Sequence

Frame = tuple[str, int, str]  # path, line and function

_NEVER_SHOWN = ("torch", "torchx_prof", "sitecustomize")
_INSTALLED = re.compile(r"/(?:site|dist)-packages/")
_STANDARD_LIBRARY = re.compile(r"/lib(?:64)?/python3\.\d+t?/")
_OURS = re.compile(r"/(?=torchx_prof/agent/)")
_WRAPPERS = tuple(f"torchx_prof/agent/{folder}/" for folder in ("marks", "watch", "probes"))
# torch.compile's name for the part of a function that follows a graph break.
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+")


class Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    HIDDEN = enum.auto()  # torch, Python itself and the agent


class FileNames:
    def __init__(self, roots: Sequence[str], scripts: str | None = None) -> None:
        """The user's files are named from the first of `roots` that holds them. pip fills `scripts`."""
        self._roots, self._scripts = roots, scripts
        self._standard_library = os.path.dirname(os.__file__) + os.sep

    def classify(self, path: str, module: str = "") -> tuple[Origin, str]:
        """Whose file it is, and its short name."""
        origin, name = self._by_path(path, module)
        package = (module or name.replace("/", ".")).partition(".")[0]
        return Origin.HIDDEN if package in _NEVER_SHOWN else origin, name

    def _by_path(self, path: str, module: str) -> tuple[Origin, str]:
        if path.startswith("<"):
            # Generated code, unless it is the program itself, from `python -c`.
            return Origin.USER if module == "__main__" else Origin.HIDDEN, path
        for pattern in (_INSTALLED, _OURS):
            if pattern.search(path):
                return Origin.LIBRARY, pattern.split(path)[-1]
        if path.startswith(self._standard_library) or _STANDARD_LIBRARY.search(path):
            return Origin.HIDDEN, _STANDARD_LIBRARY.split(path.removeprefix(self._standard_library))[-1]
        if os.path.dirname(path) == self._scripts or not os.path.splitext(path)[1]:
            # A command that pip installed only calls its package's `main`.
            return Origin.LIBRARY, os.path.basename(path)
        path = os.path.normpath(path)
        for root in self._roots:
            if path.startswith(root + os.sep):
                return Origin.USER, path[len(root) + 1 :]
        return Origin.USER, os.path.basename(path)


def spell_line(file: str, line: int, function: str) -> str:
    if resumed := _RESUMED.fullmatch(function):
        function = resumed[1]
    return f"{file}:{line} in {function}"


def spell_stack(frames: Sequence[Frame], folder: str = "") -> tuple[list[str], str | None]:
    """The lines, and the user's innermost one, else that of a library other than torch.

    Both lists have the outermost call first. `folder` is the process's working directory.
    """
    script = frames[0][0] if frames else ""
    names = FileNames([root for root in (folder, os.path.dirname(script)) if root])
    lines, innermost = [], {}
    for path, line, function in frames:
        origin, name = names.classify(path, "__main__" if path == script == "<string>" else "")
        # The agent's wrappers would make equal stacks differ between ranks.
        if not name.startswith(_WRAPPERS):
            lines.append(spell_line(name, line, function))
            innermost[origin] = lines[-1]
    return lines, innermost.get(Origin.USER) or innermost.get(Origin.LIBRARY)
