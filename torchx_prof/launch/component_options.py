"""What the two components share: the profile options as flags, and the reading of torchx's command line."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Optional, TypeVar

from torchx.specs import AppDef

from torchx_prof.errors import BadInput
from torchx_prof.launch import compatibility
from torchx_prof.options import values
from torchx_prof.options.table import OPTIONS
from torchx_prof.terminal import printable

Component = TypeVar("Component", bound=Callable[..., AppDef])


def with_profile_options(component: Component) -> Component:
    """Spell `**options` out in the signature and the docstring, from which torchx builds its flags.

    Each is an optional string: torchx would read `yes` as False, and turn an empty list into None.
    """
    signature = inspect.signature(component)
    own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    text = Optional[str]  # noqa: UP045 - the one spelling that torchx 0.7.0 knows
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=text)
        for name in OPTIONS
    ]
    component.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
    lines = (f"\n    {name}: {option.help}" for name, option in OPTIONS.items())
    component.__doc__ = inspect.cleandoc(component.__doc__ or "") + "".join(lines)
    return component


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Checks torchx first, so the block may import what depends on its internals."""
    try:
        compatibility.require("torchx")
        yield
    except BadInput as error:
        raise _without_traceback(error) from None


def _without_traceback(error: BadInput) -> BaseException:
    try:
        from torchx_prof.launch.hook import Refusal
    except Exception:
        # This torchx lacks even what a refusal is made of.
        return SystemExit(f"torchx-prof: error: {printable(str(error))}")
    return Refusal(error)


def all_words(after_dashes: tuple[str, ...], args: str | None) -> list[str]:
    try:
        return [*after_dashes, *values.words(args or "")]
    except ValueError as error:
        raise BadInput(f"--args={args!r}: {error}") from None


def inner_app(name: str, words: list[str]) -> AppDef:
    from torchx.runner.config import load_sections
    from torchx.specs import builders, finder

    try:
        function = finder.get_component(name).fn
    except (finder.ComponentNotFoundException, OSError):
        raise BadInput(
            f"--component {name!r} was not found. Give one that `torchx builtins` lists, or FILE.py:FUNCTION."
        ) from None
    try:
        return builders.materialize_appdef(function, words, load_sections(prefix="component").get(name))
    except (ValueError, KeyError) as error:
        raise BadInput(f"{name} refuses {words}: {error}") from None
