"""`headline.json`: the step time and verdict of the job's own report, so that `runs` need not redo it."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from torchx_prof.rundir.atomic import read_json, write_json
from torchx_prof.rundir.folder import Attempt
from torchx_prof.rundir.typed import or_none

_NAME = "headline.json"


class Headline(NamedTuple):
    step_ns: int | None
    verdict: str
    running: bool = False  # the report was made while the job trained on


def write_headline(attempt: Attempt, headline: Headline) -> None:
    # The report is still worth printing on a full disk.
    with contextlib.suppress(OSError):
        write_json(attempt.path / _NAME, headline._asdict())


def read_headline(attempt: Attempt) -> Headline | None:
    return or_none(Headline, read_json(attempt.path / _NAME))
