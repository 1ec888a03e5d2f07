"""Refuses a torchx or a submitit that lacks something we use. Its features decide, and not its number."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torchx_prof.errors import BadInput
from torchx_prof.launch.internals import PACKAGES, Internals

_MOST_NAMED = 4
# The public names whose modules import one of those packages.
_BUILT_ON = {"AutoExecutor": "submitit", "profile_app": "torchx", "submit": "torchx"}


class UnsupportedVersion(BadInput, ImportError):
    """Also an ImportError, since `from torchx_prof import submit` may raise it."""


class Problem(NamedTuple):
    text: str
    fix: str


def require(package: str) -> None:
    if found := problem(package):
        # Whatever failed inside the package is in the message, and its traceback would bury that.
        raise UnsupportedVersion(f"{found.text}. Nothing was queued. Run: {found.fix}") from None


def explain_failed_import(public_name: str) -> None:
    """Returns only if the failure is not that of an unsupported version."""
    if public_name in _BUILT_ON:
        require(_BUILT_ON[public_name])


@functools.cache
def problem(package: str) -> Problem | None:
    internals = PACKAGES[package]
    if not is_installed(package):
        return Problem(f"{package} is not installed", _pip_command(package))
    try:
        # Trying out a behaviour takes those names, so it would only repeat them.
        lacking = list(_missing_names(internals)) or list(_failed_behaviour(internals))
    except Exception as error:
        python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
        text = f"{installed(package)} cannot be imported under {python} ({_spell(error)})"
        return Problem(text, _pip_command(package))
    if not lacking:
        return None
    more = f"; and {len(lacking) - _MOST_NAMED} more" if len(lacking) > _MOST_NAMED else ""
    text = f"{installed(package)} lacks what torchx_prof needs: {'; '.join(lacking[:_MOST_NAMED])}{more}"
    return Problem(text, _pip_command(package))


def command_line_problem() -> Problem | None:
    """`torchx run` meets this before it reaches any code of ours, so only `doctor` can explain it."""
    from torchx.specs import finder

    try:
        finder.get_component("prof.component")
    except finder.ComponentNotFoundException:
        why, fix = "it is not registered", "install torchx_prof with pip"
    except Exception as error:
        # The newest release reads components with parts of `ast` that Python 3.14 has dropped.
        release = "torchx-nightly" if sys.version_info >= (3, 14) else None
        why, fix = _spell(error), f"run: {_pip_command('torchx', release)}"
    else:
        return None
    text = f"{installed('torchx')}, whose `torchx run` cannot load prof.component ({why})"
    return Problem(text, f"use submit(), or {fix}")


def is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def installed(package: str) -> str:
    """Like `torchx 0.7.0`. pip's record comes first, since it needs no import."""
    if versions := _versions(package):
        return " mixed with ".join(f"{name} {version}" for name, version in versions.items())
    return f"{package} {getattr(sys.modules.get(package), '__version__', 'of an unknown version')}"


def _versions(package: str) -> dict[str, str]:
    """The distributions that hold the copy which Python imports, with their versions."""
    from importlib import metadata

    spec = importlib.util.find_spec(package)
    folders = [str(Path(folder).parent) for folder in (spec and spec.submodule_search_locations) or ()]
    return {
        name: found.version
        for name in PACKAGES[package].distributions
        for found in metadata.distributions(name=name, path=folders)
    }


def _pip_command(package: str, release: str | None = None) -> str:
    pip, tested = f"{shlex.quote(sys.executable)} -m pip", PACKAGES[package].tested
    install, versions = f"{pip} install {release or f'{package}=={tested}'}", _versions(package)
    # pip would keep a damaged copy of that release, and would mix a nightly's files with the release's.
    if any(name != package or version == tested for name, version in versions.items()):
        return f"{pip} uninstall --yes {' '.join(versions)} && {install}"
    return install


def _missing_names(internals: Internals) -> Iterator[str]:
    for module_name, names in internals.names.items():
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            yield f"the module {module_name}"
            continue
        for name in names:
            path, _, arguments = name.removesuffix(")").partition("(")
            try:
                found = functools.reduce(getattr, path.split("."), module)
            except AttributeError:
                yield f"{module_name}.{path}"
                continue
            for argument in filter(None, arguments.split(", ")):
                if argument not in inspect.signature(found).parameters:  # type: ignore[arg-type]
                    yield f"the argument `{argument}` of {module_name}.{path}"


def _failed_behaviour(internals: Internals) -> Iterator[str]:
    """Only the first, since the later ones build on it."""
    for what, works in internals.behaviours.items():
        try:
            if works():
                continue
            yield what
        except Exception as error:
            yield f"{what} ({_spell(error)})"
        return


def _spell(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
