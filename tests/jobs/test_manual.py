"""Runs the commands of the README and the docs, as they stand there."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.needs import ROOT
from tests.support.cluster import eventually
from tests.support.runs import TRAIN, captured, run, succeeded
from torchx_prof import Profile, submit

BLOCK = re.compile(r"(<!-- not run: .*?-->\n)?```(sh|python|console|toml)\n(.*?)```", re.DOTALL)
# The cluster's nodes have four GPUs, and the machine may have two cores.
SMALLER = {"2x8 --gpu 8": "2x1 --gpu 1", "_per_node=8": "_per_node=1"}


def blocks(page):
    return [(language, text) for skipped, language, text in BLOCK.findall(page.read_text()) if not skipped]


# test_walks.py follows the walks.
MANUAL = sorted(set(ROOT.glob("docs/*.md")) - set(ROOT.glob("docs/my-job-*.md")))
PAGES = [page for page in (ROOT / "README.md", *MANUAL) if blocks(page)]


@pytest.mark.longest
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_of_a_page(cluster, page):
    shutil.copy(TRAIN, "train.py")
    for folder in ("examples", "slurm", "tests"):
        Path(folder).symlink_to(ROOT / folder)
    if any("prof-runs/" in text for _, text in blocks(page)):
        profile = Profile(out="prof-runs/my-run", layers="0$", tensor_stats="mean")
        succeeded(submit(["python", "train.py"], ranks_per_node=2, profile=profile))
        for name in ("before", "after"):
            Path("prof-runs", name).symlink_to("my-run")

    for language, text in blocks(page):
        for large, small in SMALLER.items():
            text = text.replace(large, small)
        if language == "toml":
            Path("prof.toml").write_text(text)
        elif language == "python":
            run(sys.executable, "-c", text)
        elif language == "sh":
            run("bash", "-euc", text)
        else:
            command, *shown = text.splitlines()
            printed = run("bash", "-euc", command.removeprefix("$ ")).stdout.splitlines()
            # Tables are as wide as the terminal.
            assert [line for line in shown if line.split() not in map(str.split, printed)] == []

    eventually(lambda: not run("squeue", "--noheader").stdout)
    for manifest in Path().glob("*runs/*/run.json"):
        status = succeeded(manifest.parent)
        steps = captured(manifest.parent)
        assert len(steps) == len(status.ranks) and all(len(marks) >= 3 for marks in steps.values())
