"""`torchx-prof config`: each resolved option and its source."""

from __future__ import annotations

import argparse
import json

from torchx_prof.cli.option_flags import add_option_flags, profile_from
from torchx_prof.options.table import OPTIONS
from torchx_prof.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help='print {name: {"value", "source"}}')
    add_option_flags(parser)


def run(args: argparse.Namespace) -> int:
    profile = profile_from(args)
    if args.json:
        options = {
            name: {"value": getattr(profile, name), "source": profile.sources[name]} for name in OPTIONS
        }
        print(json.dumps(options, indent=1))
        return 0
    for name, value in profile.to_json().items():
        shown = "(unset)" if value is None else json.dumps(value, ensure_ascii=False)
        print(printable(f"{name:<17} {profile.sources[name]:<8} {shown}"))
    return 0
