"""The variables that load the agent into a program."""

from __future__ import annotations

import json
import os
from pathlib import Path

from torchx_prof.host.runtime import agent_home
from torchx_prof.node.task import Task
from torchx_prof.protocol import CONFIG_VARIABLE, AgentConfig


def agent_variables(task: Task, backend: str, scratch: Path) -> dict[str, str]:
    own_path = task.env.get("PYTHONPATH")
    given = task.env.get("RANK", ""), task.env.get("WORLD_SIZE", "")
    options = {name: value for name, value in task.profile.to_json().items() if name in AgentConfig._fields}
    config = AgentConfig(**options)._replace(
        scratch=str(scratch),
        rank=task.rank,
        world_size=task.world_size,
        backend=backend,
        launcher=task.launcher,
        given_identity=(int(given[0]), int(given[1])) if all(map(str.isdecimal, given)) else None,
        log_averages=task.speaks_for_job,
        pythonpath=own_path,
    )
    path = os.pathsep.join(filter(None, [agent_home(scratch), own_path]))
    return {CONFIG_VARIABLE: json.dumps(config._asdict()), "PYTHONPATH": path}
