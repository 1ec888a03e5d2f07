"""What `run.json` says about how a run was made: its command, its commit and its versions."""

from __future__ import annotations

import json
import shlex
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchx_prof.rundir.atomic import write_json
from torchx_prof.rundir.folder import Attempt
from torchx_prof.rundir.masking import masked
from torchx_prof.rundir.typed import or_none

_VERSION_LABELS = {"torch": "torch", "cuda": "CUDA", "nccl": "NCCL", "nsys": "nsys", "python": "Python"}
# These say where files go, and differ between any two runs.
_PLACES = ("out", "scratch", "config")
# Every rank reads run.json, and it travels as one argument.
_LONGEST_COMMAND = 8000
_OF_AN_ATTEMPT = ("command", "git", "versions", "since_attempt")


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
    def from_manifest(cls, manifest: Mapping[str, Any], attempt: int | None = None) -> RunFacts:
        """By default, those of the latest attempt. A damaged value counts as unknown."""
        if attempt is not None:
            manifest = {**manifest, **_entry_of(manifest, attempt)}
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


def command_text(commands: Mapping[str, Sequence[str]]) -> str:
    """One line for the roles' commands, masked. Roles are named only where their commands differ."""
    lines = {role: shlex.join(masked(words)) for role, words in commands.items()}
    text, *others = dict.fromkeys(lines.values())
    if others:
        text = "; ".join(f"{role}: {line}" for role, line in lines.items())
    # An argument need not be UTF-8, and a page must be.
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= _LONGEST_COMMAND:
        return text
    # The checksum lets `diff` see a change in the part that is cut.
    rest = text[_LONGEST_COMMAND:]
    checksum = zlib.crc32(rest.encode())
    return f"{text[:_LONGEST_COMMAND]}... ({len(rest)} more characters, checksum {checksum:08x})"


def add_facts(attempt: Attempt, **facts: Any) -> None:
    """Rewrites run.json, so a job must have only one caller. Facts that are None stay as they were."""
    old = attempt.run.manifest
    new = old | {key: value for key, value in facts.items() if value is not None}
    new["versions"] = RunFacts.from_manifest(old).versions | facts.get("versions", {})
    if new == old:
        return
    # A requeued job may run other code, and the report of an earlier attempt must not claim that.
    if "since_attempt" in old and old["since_attempt"] != attempt.number:
        new["earlier"] = [*_earlier(old), {key: old.get(key) for key in _OF_AN_ATTEMPT}]
    write_json(attempt.run.manifest_path, new | {"since_attempt": attempt.number})


def _earlier(manifest: Mapping[str, Any]) -> list[dict[str, Any]]:
    entries = manifest.get("earlier")
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def _entry_of(manifest: Mapping[str, Any], attempt: int) -> Mapping[str, Any]:
    entries = [*_earlier(manifest), manifest]
    begun = [
        entry for entry in entries if type(since := entry.get("since_attempt")) is int and since <= attempt
    ]
    return begun[-1] if begun else entries[0]


def _spelled(value: object) -> str:
    if isinstance(value, list):
        value = ",".join(map(str, value))
    if value is None or value == "":
        return "unset"
    return value if isinstance(value, str) else json.dumps(value)
