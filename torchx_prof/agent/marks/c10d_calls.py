"""Reads the arguments of c10d's operators, and spells a call's mark."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from torchx_prof.notation import COMM_MARK, spell_numbers


class Operator(NamedTuple):
    op: str
    # The positions of the process group and of the tensors that give the size.
    group: int = 1
    sized_by: int = 0
    # Whether those tensors are one member's share of the whole.
    share: bool = False
    # Whether the argument after the group is the peer.
    has_peer: bool = False


OPERATORS = {
    "allreduce_": Operator("allreduce"),
    "allreduce_coalesced_": Operator("allreduce"),
    "allgather_": Operator("allgather", 2),
    "_allgather_base_": Operator("allgather", 2),
    "allgather_coalesced_": Operator("allgather", 2),
    "allgather_into_tensor_coalesced_": Operator("allgather", 2),
    "reduce_scatter_": Operator("reducescatter", 2, sized_by=1),
    "_reduce_scatter_base_": Operator("reducescatter", 2, sized_by=1),
    "reduce_scatter_tensor_coalesced_": Operator("reducescatter", 2, sized_by=1),
    "alltoall_": Operator("alltoall", 2, sized_by=1),
    "alltoall_base_": Operator("alltoall", 2, sized_by=1),
    "broadcast_": Operator("broadcast"),
    "reduce_": Operator("reduce"),
    "gather_": Operator("gather", 2, sized_by=1, share=True),
    "scatter_": Operator("scatter", 2, share=True),
    "barrier": Operator("barrier"),
    "monitored_barrier_": Operator("barrier"),
    "send": Operator("send", has_peer=True),
    "recv_": Operator("recv", has_peer=True),
    "recv_any_source_": Operator("recv"),
}


class Group:
    def __init__(self, distributed: Any, group: Any) -> None:
        try:
            backends = distributed.get_backend_config(group)
            self._ranks = distributed.get_process_group_ranks(group)
        except (KeyError, ValueError):
            # A group that was built by hand has no name or ranks that its members agree on.
            backends, self._ranks = "", []
        self.gloo_devices = {pair.partition(":")[0] for pair in backends.split(",") if pair.endswith(":gloo")}
        self._fields = (
            f'"group":{json.dumps(group.group_name)},"ranks":"{spell_numbers(sorted(self._ranks))}"'
        )

    def mark_name(self, operator: Operator, args: tuple[Any, ...]) -> str:
        size = 0 if operator.op == "barrier" else sum(map(_bytes, tensors_in(args[operator.sized_by])))
        if operator.share:
            size *= len(self._ranks)
        peer = ""
        # A peer that is out of range is for torch to refuse.
        if operator.has_peer and 0 <= (member := args[operator.group + 1]) < len(self._ranks):
            peer = f',"peer":{self._ranks[member]}'
        return f'{COMM_MARK}{{"op":"{operator.op}",{self._fields},"bytes":{size}{peer}}}'


def tensors_in(argument: Any) -> list[Any]:
    if isinstance(argument, list):
        return [tensor for item in argument for tensor in tensors_in(item)]
    return [argument]


def _bytes(tensor: Any) -> int:
    return tensor.numel() * tensor.element_size()
