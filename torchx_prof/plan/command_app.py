"""The app for a command that runs on every rank: what `dist.ddp` builds, with no shell in between."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence

import torchx
from torchx import specs

from torchx_prof.errors import BadInput
from torchx_prof.options.values import suggestion
from torchx_prof.plan import commands
from torchx_prof.plan.rewrite import DEFAULT_CPUS_KEY, literal
from torchx_prof.plan.torchrun import elastic_range

# Per rank: enough for a CUDA process, its data loader and its nsys. dist.ddp's defaults are too small.
CPUS_PER_RANK = 2
MEMORY_MB_PER_RANK = 8000
_NAME = r"[A-Za-z_][\w.]*"


def parse_shape(j: str) -> tuple[int, int]:
    match = re.fullmatch(r"(?:(?:([0-9]{1,9}):)?([0-9]{1,9})x)?([0-9]{1,9})", j.strip())
    if not match:
        raise BadInput(f"-j {j!r} is not a job's shape. Write NODESxRANKS, like 2x8.")
    if match[1] and int(match[1]) != int(match[2]):
        raise elastic_range(f"{match[1]}:{match[2]}")
    if not int(match[2] or 1) or not int(match[3]):
        raise BadInput(f"-j {j!r} has no rank. Give at least 1x1.")
    return int(match[2] or 1), int(match[3])


def parse_env(text: str) -> dict[str, str]:
    """`A=1,B=x,y`, where only a comma or semicolon before `NAME=` ends a value; or a JSON object."""
    fix = 'Write NAME=VALUE,NAME=VALUE, or JSON like {"NAME": "VALUE"}.'
    if text.lstrip().startswith("{"):
        try:
            return dict(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise BadInput(f"--env {text!r} is not JSON ({error}). {fix}") from None
    if text and not re.match(rf"{_NAME}=", text):
        raise BadInput(f"--env {text!r} does not begin with a name and '='. {fix}")
    pairs = (item.partition("=") for item in re.split(rf"[,;](?={_NAME}=)", text) if item)
    return {name: value for name, _, value in pairs}


def whole_number(name: str, value: object, lowest: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value)) or int(str(value)) < lowest:
        raise BadInput(f"{name}={value!r}: give a whole number, {lowest} or more.")
    return int(str(value))


def node_resource(
    ranks_per_node: int, cpus: object, gpus: object, memory_mb: object, named: str | None = None
) -> specs.Resource:
    """Per node. An unset amount grows with the ranks. A named resource wins, as in dist.ddp."""
    if named:
        if named not in specs.named_resources:
            raise BadInput(f"-h {named!r} is not a named resource; {_named_resource_hint(named)}")
        return dataclasses.replace(specs.named_resources[named])
    memory_mb = MEMORY_MB_PER_RANK * ranks_per_node if memory_mb is None else memory_mb
    return specs.Resource(
        cpu=whole_number("cpu", CPUS_PER_RANK * ranks_per_node if cpus is None else cpus, 0),
        gpu=whole_number("gpu", gpus or 0, 0),
        memMB=whole_number("memMB", memory_mb, 0),
    )


def _named_resource_hint(named: str) -> str:
    try:
        from torchx.specs.named_resources_aws import NAMED_RESOURCES as AWS
        from torchx.specs.named_resources_generic import NAMED_RESOURCES as GENERIC
    except ImportError:
        return "give --cpu, --gpu and --memMB instead"
    return suggestion(named, [*GENERIC, *AWS])


def command_app(
    command: Sequence[object],
    *,
    nodes: int,
    ranks_per_node: int,
    resource: specs.Resource,
    env: Mapping[str, str],
    name: str | None = None,
    role: str | None = None,
    max_retries: int = 0,
    port: object = None,
    image: str = torchx.IMAGE,
    by_torchruns_python: bool = False,
    default_cpus: bool = False,
) -> specs.AppDef:
    """With `by_torchruns_python`, `command` is a script or `-m MODULE`, and its arguments."""
    words = [_text("argument", word) for word in command]
    if not words or not words[0] or (words[0].startswith("-") and not by_torchruns_python):
        raise BadInput(f"the command {words} has no program to run. Give --script, -m, or one after `--`.")
    role = role or commands.name_of(["python", *words] if by_torchruns_python else words)
    args = [literal(word) for word in words]
    if by_torchruns_python or not commands.runs_launcher(words):
        flags = [f"--nnodes={nodes}", f"--nproc_per_node={ranks_per_node}"]
        flags += [] if port is None else [f"--master_port={port}"]
        args = ["torchrun", *flags, *([] if by_torchruns_python else ["--no_python"]), *args]
    elif ranks_per_node > 1:
        raise BadInput(
            f"{words[0]} starts ranks of its own, so it cannot run {ranks_per_node} times on a node. "
            f"Give the training command itself, or the shape {nodes}x1."
        )
    only_role = specs.Role(
        name=role,
        image=image,
        entrypoint=args[0],
        args=args[1:],
        env={key: literal(_text(f"the value of {key}", value)) for key, value in env.items()},
        num_replicas=whole_number("nodes", nodes, 1),
        max_retries=whole_number("max_retries", max_retries, 0),
        resource=resource,
        metadata={DEFAULT_CPUS_KEY: True} if default_cpus else {},
    )
    return specs.AppDef(name=name or role, roles=[only_role])


def _text(what: str, value: object) -> str:
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, int | float):
        return str(value)
    raise BadInput(f"{what} {value!r} cannot reach a program. Give text.")
