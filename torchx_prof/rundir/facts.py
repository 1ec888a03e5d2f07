"""What `run.json` says about how a run was made: its command, its commit and its versions."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torchx_prof.rundir.typed import or_none

_VERSION_LABELS = {"torch": "torch", "cuda": "CUDA", "nccl": "NCCL", "nsys": "nsys", "python": "Python"}
# These say where files go, and differ between any two runs.
_PLACES = ("out", "scratch", "config")


@dataclass(frozen=True)
class GitState:
    commit: str
    dirty: bool | None = None  # None where git did not answer in time

    @property
    def short(self) -> str:
        return self.commit[:7]

    def __str__(self) -> str:
        remarks = {True: ", with uncommitted changes", None: ", not checked for changes", False: ""}
        return self.short + remarks[self.dirty]


@dataclass(frozen=True)
class RunFacts:
    command: str | None = None  # None in a folder from before commands were recorded
    git: GitState | None = None
    versions: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> RunFacts:
        """A damaged value counts as unknown, since the report can do without it."""
        command, versions, options = (manifest.get(key) for key in ("command", "versions", "options"))
        versions = versions if isinstance(versions, dict) else {}
        return cls(
            command if isinstance(command, str) else None,
            or_none(GitState, manifest.get("git")),
            {name: version for name, version in versions.items() if isinstance(version, str)},
            options if isinstance(options, dict) else {},
        )

    def labelled(self) -> dict[str, str]:
        """Label to text, for those that are known."""
        texts = {"command": self.command, "commit": self.git and str(self.git)}
        texts |= {label: self.versions.get(name) for name, label in _VERSION_LABELS.items()}
        texts |= {name: version for name, version in self.versions.items() if name not in _VERSION_LABELS}
        return {label: text for label, text in texts.items() if text}

    def labelled_options(self) -> dict[str, str]:
        return {
            f"option {name}": _spelled(value) for name, value in self.options.items() if name not in _PLACES
        }


def _spelled(value: object) -> str:
    if isinstance(value, list):
        value = ",".join(map(str, value))
    if value is None or value == "":
        return "unset"
    return value if isinstance(value, str) else json.dumps(value)
