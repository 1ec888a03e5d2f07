"""Profile a distributed PyTorch job."""

# torchx takes every function in this module for a component, so only modules are imported.
# It also loads this module to run any other component, so what needs its internals is imported on use.
import typing
from typing import Optional

import torchx
from torchx import specs

from torchx_prof import errors
from torchx_prof.launch import component_options
from torchx_prof.options import profile


@component_options.with_profile_options
def component(
    *script_args: str,
    script: Optional[str] = None,
    m: Optional[str] = None,
    j: Optional[str] = None,
    h: Optional[str] = None,
    cpu: Optional[str] = None,
    gpu: Optional[str] = None,
    memMB: Optional[str] = None,
    env: Optional[str] = None,
    name: str = "/",
    image: str = getattr(torchx, "IMAGE", ""),
    max_retries: int = 0,
    rdzv_port: Optional[str] = None,
    args: Optional[str] = None,
    **options: typing.Any,
) -> specs.AppDef:
    """Run a job as dist.ddp does, and profile it.

    Args:
        script_args: the script's arguments or, with neither script nor m, the command
        script: the Python script to run on every rank
        m: the Python module to run on every rank
        j: NODESxRANKS, the number of nodes and of ranks on each [1x2; 1x1 for a launch script]
        h: a named resource, which wins over cpu, gpu and memMB
        cpu: CPUs per node [2 per rank]
        gpu: GPUs per node [0]
        memMB: memory per node in MB [8000 per rank]
        env: variables for the ranks, as NAME=VALUE,NAME=VALUE or as a JSON object
        name: the job's name, as EXPERIMENT/RUN or RUN [the script's]
        image: the role's image, for schedulers that use one
        max_retries: how often Slurm requeues the job after a failure
        rdzv_port: the port on which rank 0 meets the others [a free one]
        args: more script_args, in one text that is split as by a shell; a dash-word may repeat here
    """
    with component_options.refusing():
        from torchx_prof.launch import hook, scripts
        from torchx_prof.plan import command_app

        if script is not None and m is not None:
            raise errors.BadInput(f"--script {script!r} and -m {m!r} each name a program. Give one of them.")
        program = [script] if script is not None else ["-m", m] if m is not None else []
        words = [*program, *component_options.all_words(script_args, args)]
        usual_shape = "1x1" if not program and any(scripts.launcher_scripts(words)) else "1x2"
        nodes, ranks_per_node = command_app.parse_shape(usual_shape if j is None else j)
        experiment, _, run = name.partition("/") if "/" in name else ("", "", name)
        variables = {"TORCHX_TRACKING_EXPERIMENT_NAME": experiment or "default-experiment"}
        app = command_app.command_app(
            words,
            by_torchruns_python=bool(program),
            nodes=nodes,
            ranks_per_node=ranks_per_node,
            resource=command_app.node_resource(ranks_per_node, cpu, gpu, memMB, h),
            env=variables | command_app.parse_env(env or ""),
            name=run,
            max_retries=max_retries,
            port=rdzv_port,
            image=image,
            default_cpus=cpu is None and not h,
        )
        return hook.profile_app(app, profile.Profile(**options))


@component_options.with_profile_options
def wrap(
    *component_args: str, component: str, args: Optional[str] = None, **options: typing.Any
) -> specs.AppDef:
    """Profile the app of any other component.

    Args:
        component_args: that component's own arguments
        component: its name, like dist.ddp or my_components.py:train
        args: more component_args, in one text that is split as by a shell; a dash-word may repeat here
    """
    with component_options.refusing():
        from torchx_prof.launch import hook

        chosen = profile.Profile(**options)
        app = component_options.inner_app(component, component_options.all_words(component_args, args))
        return hook.profile_app(app, chosen)
