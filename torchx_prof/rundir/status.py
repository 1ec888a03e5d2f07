"""A rank's status file: what happened to it, and which files it left."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

Status = Literal["complete", "partial", "empty", "missing", "unreadable", "not_profiled"]
State = Literal["waiting", "running", "saving", "ended"]
# `sqlite` stands in for `summary` where the node lacks the analysis packages.
FileKind = Literal["trace", "summary", "sqlite", "qdstrm", "nvml", "tensors", "memory"]


@dataclass
class RunFile:
    kind: FileKind
    path: str  # relative to the run folder


@dataclass
class WindowStatus:
    index: int
    status: Status
    reason: str | None = None
    # The steps that finished inside the window. A trace may also hold the start of one that did not.
    steps: list[int] = field(default_factory=list)
    events: int | None = None
    files: list[RunFile] = field(default_factory=list)

    def paths(self, kind: FileKind) -> list[str]:
        """One file of a kind, or one per process where a launcher started several."""
        return [file.path for file in self.files if file.kind == kind]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> WindowStatus:
        window = cls(**_known(cls, data))
        window.files = [RunFile(**_known(RunFile, file)) for file in data["files"]]
        return window


@dataclass
class RankStatus:
    rank: int
    host: str | None = None
    state: State = "waiting"
    # Until the rank has ended, this judges the windows saved so far.
    status: Status = "missing"
    reason: str | None = None
    exit_code: int | None = None
    # Why the program ended, unless it simply finished.
    ending: str | None = None
    steps_seen: int = 0
    # Set on a host's device-metrics rank: `nsys`, `nvml-gpm` or `nvml`, and why it is not `nsys`.
    metrics_source: str | None = None
    metrics_reason: str | None = None
    notes: list[str] = field(default_factory=list)
    windows: list[WindowStatus] = field(default_factory=list)
    # Whether every window has been dealt with, though the program may still run.
    settled: bool = False
    # The files behind the rank's standard output and error, and its supervisor as `pid:start time`.
    logs: dict[str, str] = field(default_factory=dict)
    process: str | None = None

    def abandoned(self, cause: str | None) -> RankStatus:
        """This status, for a rank whose job is over though it never said so."""
        silence = "the rank never started" if self.state == "waiting" else "the rank's supervisor was killed"
        ending = f"{silence}, or could not write to the run folder" + (f" ({cause})" if cause else "")
        if self.settled:
            return replace(self, state="ended", ending=self.ending or ending)
        status: Status = "partial" if self.status == "complete" else self.status
        return replace(self, state="ended", ending=self.ending or ending, status=status, reason=ending)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> RankStatus:
        status = cls(**_known(cls, data))
        status.windows = [WindowStatus.from_json(window) for window in data["windows"]]
        return status


def _known(kind: type, data: dict[str, Any]) -> dict[str, Any]:
    """Later releases may add keys within a format version."""
    return {f.name: data[f.name] for f in fields(kind) if f.name in data}
