"""A program that was written against a release keeps working."""

import json
import os
import pickle
import sys
from pathlib import Path

import pytest

from tests.needs import ROOT
from tests.support.runs import LIGHT, run
from torchx_prof import Job, Profile

HERE = Path(__file__).parent
# How release 60a0c18 starts a module of ours. Its queued submitit jobs hold this text.
RELEASED_BOOT = (
    "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; "
    'sys.exit(__import__("torchx_prof." + sys.argv.pop(1), fromlist="_").main(*sys.argv[1:]))'
)
# An unset `j` still means 1x2, except for a launch script, which that shape would run twice on a node.
CORRECTED = {"torchx_prof.components:component(j='1x2')"}


@pytest.fixture(scope="module")
def facts(nsys, tmp_path_factory):
    env = {name: value for name, value in os.environ.items() if not name.startswith("TORCHX_PROF_")}
    env["PATH"] = os.path.dirname(nsys)
    return set(
        run(
            sys.executable, HERE / "surface.py", env=env, cwd=tmp_path_factory.mktemp("cwd")
        ).stdout.splitlines()
    )


@pytest.mark.parametrize("release", sorted(HERE.glob("*.txt")), ids=lambda path: path.stem)
def test_names_arguments_flags_options_and_json_keys_stay(facts, release):
    released = release.read_text().splitlines()
    assert len(released) > 500
    assert [fact for fact in released if fact not in facts | CORRECTED] == []


def test_a_submitit_job_that_was_queued_before_an_upgrade_runs(nsys, tmp_path):
    options = json.dumps(Profile(steps="2:4", out=tmp_path / "run", nsys=nsys).to_json())
    run(sys.executable, "-c", RELEASED_BOOT, ROOT, "node.handwritten", options, *LIGHT, cwd=tmp_path)
    assert Job(tmp_path / "run").status().ranks[0].windows[0].steps == [2, 3]


def test_a_pickled_job_of_the_executor_loads():
    pickled = b"ctorchx_prof.launch.executor\n_Profiled\n)\x81}V_job\nVthe job\nsb."
    assert pickle.loads(pickled)._job == "the job"
