"""`profile_app`, and the roles through which torchx hands us its scheduler's request."""

from __future__ import annotations

import copy
import dataclasses
import os
import platform
from typing import Any

import torchx
from torchx.specs import AppDef, Role
from torchx.specs.finder import ComponentValidationException

from torchx_prof import __version__
from torchx_prof.errors import BadInput
from torchx_prof.launch import compatibility, requests, scripts, torchx_errors
from torchx_prof.launch.facts import with_launch_facts
from torchx_prof.launch.out_folder import check_out, out_path
from torchx_prof.options.profile import Profile, checked_profile
from torchx_prof.plan.job_plan import JobPlan, Replica
from torchx_prof.plan.layout import Layout
from torchx_prof.plan.notices import notices
from torchx_prof.plan.rewrite import rewrite
from torchx_prof.terminal import printable, say


class Refusal(BadInput, ComponentValidationException):
    """Bad input, as an error that `torchx run` prints without a traceback."""

    def __init__(self, error: object) -> None:
        super().__init__(printable(str(error)))


class _Shared:
    """Keeps the layout from being copied for each replica, and from being printed in a dry run."""

    def __init__(self, layout: Layout, replicas: dict[str, int]) -> None:
        self.layout = layout
        self.replicas = replicas

    def __deepcopy__(self, memo: object) -> _Shared:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Shared) and self.layout == other.layout

    def __repr__(self) -> str:
        return f"<{self.layout.world_size} ranks on {self.layout.nodes} nodes>"


@dataclasses.dataclass
class ProfiledRole(Role):
    placement: _Shared | None = None

    def pre_proc(self, scheduler: str, dryrun_info: Any) -> Any:
        """torchx calls this on each role, after adding its variables. The last call builds the request."""
        assert self.placement is not None
        try:
            roles = vars(dryrun_info).setdefault("_torchx_prof_roles", {})
            if not roles:
                requests.check(scheduler, dryrun_info.request, self.placement.replicas)
            roles[self.name] = self
            if roles.keys() == self.placement.replicas.keys():
                dryrun_info.request = _pack(
                    scheduler, dryrun_info, self.placement.layout, list(roles.values())
                )
        except BadInput as error:
            raise Refusal(error) from None
        return dryrun_info


def profile_app(app: AppDef, profile: Profile | None = None) -> AppDef:
    """A new app with one replica per rank, whose profiled ranks run under nsys. `app` is not changed."""
    compatibility.require("torchx")
    if not isinstance(app, AppDef):
        raise BadInput(f"{app!r} is not an AppDef. Give what a torchx component returns.")
    for role in app.roles:
        if isinstance(role, ProfiledRole):
            raise BadInput(f"the app {app.name!r} is profiled already. Give the original one.")
        if type(role).pre_proc is not Role.pre_proc:
            raise BadInput(
                f"role {role.name!r} has its own pre_proc, which cannot be kept. Give a plain Role."
            )
    rewritten, layout = rewrite(app, checked_profile(profile))
    placement = _Shared(layout, {role.name: role.num_replicas for role in rewritten.roles})
    rewritten.roles = [
        ProfiledRole(**{f.name: getattr(role, f.name) for f in dataclasses.fields(Role)}, placement=placement)
        for role in rewritten.roles
    ]
    return rewritten


def _pack(scheduler: str, dryrun_info: Any, layout: Layout, roles: list[Role]) -> Any:
    run_id = os.urandom(4).hex()
    out = out_path(layout.profile, f"prof-runs/{layout.name}-{run_id}")
    check_out(out)
    group_of = {placement.role: placement.group_index for placement in layout.placements()}
    images: dict[int, str] = {}
    replicas = {}
    for role in roles:
        # torchx points only the first role at the copy of the workspace.
        image = images.setdefault(group_of[role.name], role.image)
        replicas[role.name] = Replica([role.entrypoint, *role.args], copy.copy(role.env), image)
    versions = {"torchx_prof": __version__, "torchx": torchx.__version__, "python": platform.python_version()}
    plan = JobPlan(run_id, out, layout, replicas, versions)
    plan = with_launch_facts(plan, getattr(dryrun_info.request, "job_dir", None))
    request = requests.pack(scheduler, dryrun_info.request, plan)
    vars(dryrun_info)["torchx_prof_plan"] = plan
    if scheduler == "slurm":
        torchx_errors.explain_uncaught(request.cmd, out)
    for notice in notices(layout, getattr(request, "directives", None)):
        say(notice)
    scripts.warn_of_missing_scripts(roles, getattr(request, "job_dir", None) or ".")
    scripts.warn_of_repeated_launchers(
        [role for role in roles if layout.groups[group_of[role.name]].ranks_per_node > 1], layout.nodes
    )
    return request
