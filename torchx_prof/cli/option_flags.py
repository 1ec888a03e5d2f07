"""The profile options as flags, for the commands that take them."""

from __future__ import annotations

import argparse
from collections.abc import Iterable

from torchx_prof.options.profile import Profile
from torchx_prof.options.table import OPTIONS


def add_option_flags(parser: argparse.ArgumentParser, names: Iterable[str] = OPTIONS) -> None:
    group = parser.add_argument_group(
        "profile options", "A value that starts with a dash needs --flag=value."
    )
    for name in names:
        option = OPTIONS[name]
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        if isinstance(option.default, bool):
            group.add_argument(*spellings, nargs="?", const="true", metavar="BOOL", help=option.help)
        else:
            group.add_argument(*spellings, metavar="VALUE", help=option.help)


def profile_from(args: argparse.Namespace) -> Profile:
    return Profile(**{name: getattr(args, name, None) for name in OPTIONS})
