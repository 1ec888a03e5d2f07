"""The variables that torchrun gives a rank."""

from __future__ import annotations

from torchx_prof.plan.layout import Group


def rank_variables(group: Group, node: int, local_rank: int, host: str, port: int) -> dict[str, str]:
    """`node` counts within the group, and each group is a world of its own."""
    rank, world_size = node * group.ranks_per_node + local_rank, group.nodes * group.ranks_per_node
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": node,
        "ROLE_RANK": rank,
        "ROLE_NAME": group.elastic_role,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": group.ranks_per_node,
        "GROUP_WORLD_SIZE": group.nodes,
        "ROLE_WORLD_SIZE": world_size,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
    }
    return {name: str(value) for name, value in variables.items()}


def elastic_variables(job_id: str, attempt: int) -> dict[str, str]:
    """Lightning, for one, knows by these that its ranks have been started for it."""
    return {
        "TORCHELASTIC_RUN_ID": job_id,
        "TORCHELASTIC_RESTART_COUNT": str(attempt),
        "TORCHELASTIC_MAX_RESTARTS": "0",
        # There is no torchrun to host the store, so rank 0 must.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def torchrun_defaults(group: Group) -> dict[str, str]:
    """The variables that torchrun sets only where the user has not set them."""
    threads = {"OMP_NUM_THREADS": "1"} if group.ranks_per_node > 1 else {}
    return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **threads}
