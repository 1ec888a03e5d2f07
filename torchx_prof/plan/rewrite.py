"""The rewrite: a new app with a replica per rank, and nsys in front of the profiled ones."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections import Counter
from typing import NamedTuple

from torchx.specs import AppDef, Role

from torchx_prof.errors import BadInput
from torchx_prof.notation import spell_numbers
from torchx_prof.options.profile import Profile
from torchx_prof.options.slurm_args import asks_for_cpus, asks_for_gpus
from torchx_prof.options.values import suggestion
from torchx_prof.plan import commands, torchrun
from torchx_prof.plan.layout import Duty, Group, Layout
from torchx_prof.plan.nsys_flags import nsys_flags, spell

# In the metadata of a role whose CPUs we chose.
DEFAULT_CPUS_KEY = "torchx_prof/default_cpus"


class _Original(NamedTuple):
    role: Role
    group: Group
    command: list[str]
    env: dict[str, str]


def literal(text: str) -> str:
    """`text`, safe from torchx's macros."""
    return text.replace("$", "$$")


def rewrite(app: AppDef, profile: Profile) -> tuple[AppDef, Layout]:
    _check_names(app, profile)
    originals = [_read(role, profile) for role in app.roles]
    layout = Layout(commands.file_safe(app.name), profile, tuple(original.group for original in originals))
    profile.check_fits(layout.nodes, layout.world_size)
    _check_chosen_ranks(layout)

    replicas = Counter(
        (placement.group_index, placement.duty, placement.role) for placement in layout.placements()
    )
    roles = [_role(originals[index], profile, duty, name, n) for (index, duty, name), n in replicas.items()]
    for name, uses in Counter(role.name for role in roles).items():
        if uses > 1:
            raise BadInput(f"two roles would be named {name!r}. Rename the role of that name.")
    return dataclasses.replace(app, roles=roles, metadata=dict(app.metadata)), layout


def _check_names(app: AppDef, profile: Profile) -> None:
    names = [role.name for role in app.roles]
    if not names:
        raise BadInput(f"the app {app.name!r} has no role. Add one.")
    for name in names:
        if not re.fullmatch(r"[^/\x00-\x1f]+", name) or names.count(name) > 1:
            raise BadInput(
                f"the role name {name!r} cannot name a log file. Give each role its own, without '/'."
            )
    for name in profile.roles:
        if name not in ("all", *names):
            raise BadInput(f"roles={name!r}: the app has no such role; {suggestion(name, names)}")


def _check_chosen_ranks(layout: Layout) -> None:
    ranks = layout.profile.ranks
    if ranks != "all":
        chosen = [
            placement.rank for placement in layout.placements() if layout.groups[placement.group_index].chosen
        ]
        if outside := sorted(set(ranks).difference(chosen)):
            raise BadInput(
                f"ranks={spell_numbers(ranks)!r}: rank {outside[0]} is in a role that `roles` leaves out. "
                f"Choose from {spell_numbers(chosen) or 'a role that is profiled'}."
            )


def _read(role: Role, profile: Profile) -> _Original:
    command = [role.entrypoint, *role.args]
    _check_role(role, command)
    nodes, resource = role.num_replicas, role.resource
    gpus = max(resource.gpu, 0)
    has_gpus = gpus > 0 or asks_for_gpus(profile.sbatch_args)
    group = Group(
        name=role.name,
        nodes=nodes,
        ranks_per_node=1,
        cpus=max(resource.cpu, 0),
        gpus=gpus,
        memory_mb=max(resource.memMB, 0),
        default_cpus=DEFAULT_CPUS_KEY in role.metadata and not asks_for_cpus(profile.sbatch_args),
        chosen="all" in profile.roles or role.name in profile.roles,
        collects_metrics=profile.gpu_metrics == "on" or (profile.gpu_metrics == "auto" and has_gpus),
    )
    # A role that is left out runs just as it was written, torchrun and all.
    found = torchrun.read(command, role.env, nodes, gpus) if group.chosen else None
    if found is None:
        # Given LOCAL_RANK, Lightning and Accelerate would not start a process for each GPU.
        starts_ranks = commands.runs_launcher(command) or (nodes == 1 and gpus > 1)
        group = dataclasses.replace(group, whole_replica=True, gets_rank_variables=not starts_ranks)
        return _Original(role, group, command, role.env)
    group = dataclasses.replace(
        group,
        ranks_per_node=found.ranks_per_node,
        torchrun=found.program,
        elastic_role=found.elastic_role,
        port=found.port,
    )
    return _Original(role, group, found.command, {**role.env, **found.env})


def _check_role(role: Role, command: list[str]) -> None:
    if role.num_replicas < 1:
        raise BadInput(f"role {role.name!r} has {role.num_replicas} replicas. Give it at least 1.")
    if role.min_replicas not in (None, role.num_replicas):
        raise torchrun.elastic_range(f"{role.min_replicas}:{role.num_replicas}")
    if not role.entrypoint or role.entrypoint == Role("", "").entrypoint:
        raise BadInput(f"role {role.name!r} has no entrypoint. Name the program to run.")
    for word in (*command, *role.env, *role.env.values()):
        if not isinstance(word, str) or "\0" in word:
            raise BadInput(f"{word!r} in role {role.name!r} cannot reach a program. Give text, without NUL.")
    for name in role.env:
        if not name or "=" in name:
            raise BadInput(f"{name!r} in role {role.name!r} cannot name a variable. Give a name without '='.")
    if role.entrypoint.rpartition("/")[2] == "nsys":
        raise BadInput(f"role {role.name!r} runs under nsys already. Give the command without nsys.")


def _role(original: _Original, profile: Profile, duty: Duty, name: str, replicas: int) -> Role:
    role, group = copy.deepcopy(original.role), original.group
    role.name, role.num_replicas, role.min_replicas, role.env = name, replicas, None, dict(original.env)
    program, *args = original.command
    if duty != "unprofiled" and profile.backend == "nsys":
        flags = [literal(flag) for flag in spell(nsys_flags(profile, metrics=duty == "metrics"))]
        program, args = profile.nsys or "nsys", ["profile", *flags, program, *args]
    role.entrypoint, role.args = program, args
    for field in ("cpu", "gpu", "memMB"):
        if (amount := getattr(role.resource, field)) > 0:
            setattr(role.resource, field, max(amount // group.ranks_per_node, 1))
    return role
