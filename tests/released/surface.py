"""Prints what programs can rely on, one fact a line, of the torchx_prof that Python finds first.

After a release, record its facts from a checkout of it:

    PYTHONPATH=CHECKOUT python tests/released/surface.py > tests/released/COMMIT.txt
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
from pathlib import Path

import torchx_prof
from torchx_prof.cli.main import COMMANDS, main

DATA = Path(__file__).parent.parent / "data"
RUN, TRACES = DATA / "runs" / "format-1", DATA / "recordings" / "torch-straggler"
# What the manual imports, and what a queued job, a saved batch script or a pickle names.
BY_PATH = [
    *("cli.main:main", "components:component", "components:wrap", "rundir.tensor_stats:merge_files"),
    *("node.batch:main", "node.handwritten:main", "node.planned:main", "launch.enqueue:main"),
    *("launch.call:main", "launch.call:CallFailed", "launch.executor:_Profiled", "launch.job:JobStatus"),
    *(
        "launch.executor:AutoExecutor",
        "launch.hook:ProfiledRole",
        "launch.job:Job",
        "options.profile:Profile",
    ),
    *("errors:BadInput", "errors:RunFailed", "rundir.status:RankStatus", "rundir.status:WindowStatus"),
]
JSON_COMMANDS = {
    "report": [["report", RUN], ["report", TRACES], ["report", DATA / "recordings" / "nsys-straggler"]],
    "diff": [["diff", TRACES / "rank0.json.gz", TRACES / "rank1.json.gz", "--fail-above=5"]],
    "status": [["status", RUN]],
    "config": [["config"]],
    "doctor": [["doctor", "--nsys=/no/such/nsys"]],
}


def signature(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        # Which image torchx names depends on its version.
        has_default = parameter.default is not parameter.empty and parameter.name != "image"
        yield f"{name}({stars}{parameter.name}{f'={parameter.default!r}' * has_default})"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({parameter.name}) is argument {position}"
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    yield f"{name} requires ({', '.join(p.name for p in named if p.default is p.empty)})"


def described(name, value):
    yield name
    if inspect.isfunction(value):
        yield from signature(name, value)
    elif inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("torchx_prof")]
        yield from (f"{name} is a {base.__name__}" for base in value.__bases__ if base not in ours)
        for base in ours:
            yield from (f"{name}.{field}" for field in inspect.get_annotations(base))
            for member, found in vars(base).items():
                is_constructor = member == "__init__" and not dataclasses.is_dataclass(base)
                if is_constructor or member == "__call__" or not member.startswith("_"):
                    yield from described(f"{name}.{member}", getattr(found, "__func__", found))


def python_names():
    for name in (*torchx_prof.__all__, "range", "__version__"):
        yield from described(f"torchx_prof.{name}", getattr(torchx_prof, name))
    for path in BY_PATH:
        module, name = path.split(":")
        value = getattr(importlib.import_module(f"torchx_prof.{module}"), name)
        if name not in torchx_prof.__all__:
            yield from described(f"torchx_prof.{path}", value)
        else:
            yield f"torchx_prof.{path}"
    report, job = torchx_prof.load_report(TRACES), torchx_prof.Job(RUN)
    examples = {"Report": report, "Job": job, "Report.ranks[]": report.ranks[0]}
    examples |= {"Report.findings[]": report.findings[0], "Report.stragglers[]": report.stragglers[0]}
    for name, example in examples.items():
        yield from (f"{name}.{member}" for member in dir(example) if not member.startswith("_"))
    for name in ("to_json", "json_bytes", "write_html", "problems"):
        yield from signature(f"Report.{name}", getattr(report, name))


def flags():
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"torchx_prof.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            for name in action.option_strings or [action.dest]:
                yield f"torchx-prof {command} {name} takes {1 if action.nargs is None else action.nargs}"


def options():
    for name, default in torchx_prof.Profile.from_json({}).to_json().items():
        yield f"option {name}={default!r}"


def keys(path, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from keys(f"{path}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from keys(f"{path}[]", inner)


def json_keys():
    for name, commands in JSON_COMMANDS.items():
        for words in commands:
            with contextlib.redirect_stdout(printed := io.StringIO()):
                main([*map(str, words), "--json"])
            # All tables of averages have the same rows.
            found = keys(f"{name} --json ", json.loads(printed.getvalue()))
            yield from (re.sub(r"averages\.\w+\[\]", "averages.*[]", key) for key in found)


if __name__ == "__main__":
    print("\n".join(sorted({*python_names(), *flags(), *options(), *json_keys()})))
