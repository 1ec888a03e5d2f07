"""The user's own nsys flags: read by name, and refused where they would break the plan."""

from __future__ import annotations

import re

from torchx_prof.options import values

_LONG_NAMES = {
    "b": "backtrace",
    "c": "capture-range",
    "d": "duration",
    "e": "env-var",
    "f": "force-overwrite",
    "h": "help",
    "n": "inherit-environment",
    "o": "output",
    "p": "nvtx-capture",
    "s": "sample",
    "t": "trace",
    "w": "show-output",
    "x": "stop-on-exit",
    "Y": "start-later",
    "y": "delay",
}
_RESERVED = {
    "each rank's report has its own name; choose the folder with `out`": ("output", "auto-report-name"),
    "a GPU's counters admit one collector; use `gpu_metrics` and `metrics_nodes`": (
        "gpu-metrics-devices",
        "gpu-metrics-device",
    ),
    "the window is set by `steps`": (
        "capture-range",
        "capture-range-end",
        "nvtx-capture",
        "duration",
        "delay",
        "start-later",
    ),
    "the supervisor runs the session; remove the flag, or use after=exit to end the job early": (
        "kill",
        "wait",
        "stop-on-exit",
        "session-new",
        "run-as",
    ),
    "the program's environment and output do not pass through nsys; set variables with --env": (
        "inherit-environment",
        "show-output",
    ),
    "run `torchx-prof report`, `nsys stats` or `nsys export` on the saved reports": ("stats", "export"),
    "give the flags themselves": ("command-file", "help"),
}


def by_name(words: list[str]) -> dict[str, str | None]:
    """Long names without their dashes. A later flag replaces an earlier one."""
    flags: dict[str, str | None] = {}
    waiting = None
    for word in words:
        if long := re.fullmatch(r"--(\w[\w-]*)(?:=(.*))?", word, re.DOTALL):
            name, value = long[1], long[2]
        elif re.match(r"-[A-Za-z]", word):
            if word[1] not in _LONG_NAMES:
                raise ValueError(f"give {word[:2]} by its long name, as --name=value")
            name, value = _LONG_NAMES[word[1]], word[2:].removeprefix("=") or None
        elif waiting:
            name, value = waiting, word
        else:
            raise ValueError(f"{word!r} belongs to no flag; write each as --name=value")
        flags[name] = value
        waiting = name if value is None else None
    return flags


def parse(value: object) -> list[str]:
    words = values.flag_words(value)
    for name in by_name(words):
        for fix, reserved in _RESERVED.items():
            if name in reserved:
                raise ValueError(f"--{name} would break the plan: {fix}")
    return words
