"""Finds the processes that are ranks among a program's: one, or one for each that a launcher has started."""

from __future__ import annotations

from dataclasses import dataclass, field

from torchx_prof.host import processes
from torchx_prof.node.hang.orders import ExaminationOrder
from torchx_prof.node.hang.questioning import Questioned

_IDENTITY = ("RANK", "WORLD_SIZE")


@dataclass(frozen=True)
class Identity:
    rank: int
    launched: bool = False
    world_size: int = field(default=0, compare=False)  # of a launched one


def find_trainers(order: ExaminationOrder, tree: list[Questioned]) -> dict[Identity, Questioned]:
    """Children inherit their parent's rank. Of equally fit processes, the topmost is taken."""

    def fitness(process: Questioned) -> tuple[bool, ...]:
        trains = str(process.pid) in order.logged_ranks or bool(process.answer and process.answer.trains)
        return trains, process.is_python and not process.is_loader, process.is_python

    chosen: dict[Identity, Questioned] = {}
    for process in tree:
        identity = _identity(order, process)
        if identity not in chosen or fitness(process) > fitness(chosen[identity]):
            chosen[identity] = process
    return (
        {identity: process for identity, process in chosen.items() if identity.launched}
        or _spawned(order, tree)
        or chosen
    )


def _spawned(order: ExaminationOrder, tree: list[Questioned]) -> dict[Identity, Questioned]:
    """Until they join a group, the children of `torch.multiprocessing.spawn` go by when they started."""
    parent = next((process for process in tree if process.is_inside("/torch/multiprocessing/", "join")), None)
    children = [process for process in tree if parent and process.parent == parent.pid and process.is_python]
    ranks = sorted(
        (p for p in children if "resource_tracker" not in processes.proc_text(p.pid, "cmdline")), key=_start
    )
    first, size = order.rank * len(ranks), order.tasks * len(ranks)
    return {Identity(first + local, True, size): process for local, process in enumerate(ranks)}


def _start(process: Questioned) -> tuple[int, int]:
    return int((processes.identity(process.pid) or ":0").partition(":")[2]), process.pid


def _identity(order: ExaminationOrder, process: Questioned) -> Identity:
    if (answer := process.answer) is not None:
        if answer.launched and answer.rank is not None:
            return Identity(answer.rank, True, answer.world_size or 1)
        return Identity(order.rank)
    pairs = (entry.partition("=") for entry in processes.proc_text(process.pid, "environ").split("\0"))
    env = {name: value for name, _, value in pairs if name in _IDENTITY and value.isdecimal()}
    if len(env) == len(_IDENTITY) and not env.items() <= order.env.items():
        return Identity(int(env["RANK"]), True, int(env["WORLD_SIZE"]))
    # `spawn` numbers its processes without the environment. Their peers tell the world's size.
    logged = order.logged_ranks.get(str(process.pid))
    if logged is not None and (order.launcher or logged != order.rank):
        return Identity(logged, True, logged + 1)
    return Identity(order.rank)
