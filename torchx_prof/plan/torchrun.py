"""Takes a torchrun command apart, so that each of its ranks can be started by itself."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

from torchx_prof.errors import BadInput
from torchx_prof.plan import commands

_SWITCHES = {"standalone", "module", "no_python"}
_SHORT = {"m": "module", "r": "redirects", "t": "tee"}
# The supervisor does these jobs itself: it finds the first host, and keeps a log per rank.
_TAKEN_OVER = {
    *("rdzv_backend", "rdzv_id", "rdzv_conf", "rdzv_endpoint", "standalone", "monitor_interval"),
    *("node_rank", "master_addr", "local_addr", "tee"),
}
_KEPT = {"nnodes", "nproc_per_node", "master_port", "role", "module", "no_python"}
_HARMLESS = {"max_restarts": "0", "redirects": "0", "start_method": "spawn"}
_STOCK_PORT = "29500"


class Torchrun(NamedTuple):
    ranks_per_node: int
    command: list[str]  # one rank's
    program: str | None  # the torchrun whose Python is to run it
    env: dict[str, str]  # assignments in front of it
    elastic_role: str
    port: int | None


def read(command: Sequence[str], env: Mapping[str, str], nodes: int, gpus: int) -> Torchrun | None:
    """None for any other command."""
    words, assigned = list(command), {}
    if (script := commands.shell_script(command)) is not None:
        words = commands.simple_words(script) or []
        while words and re.match(r"[A-Za-z_]\w*=", words[0]):
            name, _, assigned[name] = words.pop(0).partition("=")
    if words and PurePath(words[0]).name == "torchrun":
        python, program, words = "python", words[0], words[1:]
    elif words[1:3] == ["-m", "torch.distributed.run"]:
        python, program, words = words[0], None, words[3:]
    else:
        return None

    flags = {
        name[4:].lower(): value for name, value in {**env, **assigned}.items() if name.startswith("PET_")
    }
    flags |= _take_flags(words)
    _check(flags, nodes)
    if not words:
        raise BadInput("torchrun is given no script. Add one.")
    if flags.get("no_python", "0") != "0":
        program = None
    else:
        words = [python, *(["-m"] if flags.get("module", "0") != "0" else []), *words]
    ranks = _ranks_per_node(flags.get("nproc_per_node", "1"), gpus)
    return Torchrun(ranks, words, program, assigned, flags.get("role", "default"), _port(flags))


def _take_flags(words: list[str]) -> dict[str, str]:
    flags = {}
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if word == "--":
            break
        name, has_value, value = word.lstrip("-").partition("=")
        name = _SHORT.get(name, name.replace("-", "_"))
        # torchrun takes any prefix that names one flag, and `--nproc` is common.
        matches = [known for known in (*_KEPT, *_TAKEN_OVER, *_HARMLESS) if known.startswith(name)]
        name = matches[0] if len(matches) == 1 else name
        if name in _SWITCHES:
            value = "1"
        elif not has_value and words:
            value = words.pop(0)
        flags[name] = value
    return flags


def _check(flags: Mapping[str, str], nodes: int) -> None:
    for name, value in flags.items():
        if name not in _KEPT | _TAKEN_OVER and _HARMLESS.get(name) != value:
            fix = "Use the role's max_retries" if name == "max_restarts" else "Remove it"
            raise BadInput(
                f"torchrun's --{name} {value} cannot be kept, because each rank is started without torchrun. "
                f"{fix}, or keep torchrun and run `torchrun --no-python torchx-prof exec -- python ...`."
            )
    span = "1" if "standalone" in flags else flags.get("nnodes", "1")
    if len(set(span.split(":"))) > 1:
        raise elastic_range(span)
    if span.split(":")[0] != str(nodes):
        raise BadInput(
            f"torchrun's --nnodes {span} differs from the role's {nodes} replicas. Make them equal."
        )


def elastic_range(span: str) -> BadInput:
    return BadInput(
        f"the elastic node range {span} cannot be kept, because each rank has a fixed place. "
        f"Give one number of nodes, like {span.rpartition(':')[2]}."
    )


def _ranks_per_node(value: str, gpus: int) -> int:
    if value in ("gpu", "auto") and gpus > 0:
        return gpus
    if not re.fullmatch(r"[0-9]{1,9}", value) or not int(value):
        raise BadInput(
            f"torchrun's --nproc_per_node {value} gives no count before the job starts. Give a number."
        )
    return int(value)


def _port(flags: Mapping[str, str]) -> int | None:
    """None leaves the choice to the job. The stock port would collide with any other job on the node."""
    endpoint = flags.get("rdzv_endpoint", "").partition(":")[2]
    port = flags.get("master_port") or ("0" if endpoint in ("", _STOCK_PORT) else endpoint)
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise BadInput(f"{port!r} is not a port. Give a number up to 65535, or none to get a free one.")
    return int(port) or None
