"""All that the nodes need to know about a job, as one JSON text whose size does not depend on the nodes."""

from __future__ import annotations

import json
import string
from dataclasses import asdict, dataclass
from typing import Any

from torchx_prof.options.nsys_args import by_name
from torchx_prof.options.profile import Profile
from torchx_prof.plan.layout import Group, Layout
from torchx_prof.plan.nsys_flags import Flags

FIRST_HOST_VARIABLE = "TORCHX_RANK0_HOST"


@dataclass(frozen=True)
class Replica:
    """What a role's replicas run, with torchx's macros still in it."""

    words: list[str]
    env: dict[str, str]
    image: str

    def expand(self, job_id: str, node: int) -> Replica:
        macros = {
            "app_id": job_id,
            "replica_id": node,
            "img_root": self.image,
            "rank0_env": FIRST_HOST_VARIABLE,
        }

        def expanded(text: str) -> str:
            return string.Template(text).safe_substitute(macros)

        env = {name: expanded(value) for name, value in self.env.items()}
        return Replica([expanded(word) for word in self.words], env, self.image)

    def split_nsys(self) -> tuple[str, Flags, list[str]]:
        """The program, the flags and the command of `nsys profile --name=value... COMMAND`."""
        start = next(i for i, word in enumerate(self.words) if i > 1 and not word.startswith("--"))
        return self.words[0], by_name(self.words[2:start]), self.words[start:]


@dataclass(frozen=True)
class JobPlan:
    id: str
    out: str
    layout: Layout
    replicas: dict[str, Replica]
    versions: dict[str, str]
    git: dict[str, Any] | None = None  # at the launch
    runs_copy: bool = False  # of the working directory, which torchx made at the launch
    command: str | None = None  # for run.json; a script from an older dry run has none

    def commands(self) -> dict[str, list[str]]:
        """What each role of the original app runs on a rank, without nsys."""
        found: dict[str, list[str]] = {}
        for placement in self.layout.placements():
            name = self.layout.groups[placement.group_index].name
            if name not in found:
                replica = self.replicas[placement.role]
                under_nsys = placement.duty != "unprofiled" and self.layout.profile.backend == "nsys"
                words = replica.split_nsys()[2] if under_nsys else replica.words
                # Macros stay, since the job's id would make any two commands differ.
                found[name] = [string.Template(word).safe_substitute() for word in words]
        return found

    def to_text(self) -> str:
        plan = {
            "id": self.id,
            "out": self.out,
            "name": self.layout.name,
            "options": self.layout.profile.to_json(),
            "groups": [asdict(group) for group in self.layout.groups],
            "replicas": {role: asdict(replica) for role, replica in self.replicas.items()},
            "versions": self.versions,
            "git": self.git,
            "runs_copy": self.runs_copy,
            "command": self.command,
        }
        # A line for each key keeps it readable in a dry run.
        return (
            "{" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in plan.items()) + "}"
        )

    @classmethod
    def from_text(cls, text: str) -> JobPlan:
        plan: dict[str, Any] = json.loads(text)
        groups = tuple(Group(**group) for group in plan["groups"])
        layout = Layout(plan["name"], Profile.from_json(plan["options"]), groups)
        replicas = {role: Replica(**replica) for role, replica in plan["replicas"].items()}
        added = {key: plan[key] for key in ("git", "runs_copy", "command") if key in plan}
        return cls(plan["id"], plan["out"], layout, replicas, plan["versions"], **added)
