import os
import time
from pathlib import Path

import pytest

from tests.support.repository import git, make_repository
from torchx_prof.host.git import git_state
from torchx_prof.rundir.facts import GitState


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_only_changes_to_tracked_files_make_a_tree_dirty():
    commit = make_repository()
    Path("prof-runs").mkdir()
    Path("prof-runs/log").touch()
    assert git_state("prof-runs", 60) == GitState(commit, False)
    Path("tracked").write_text("changed")
    assert git_state(".", 60) == GitState(commit, True)
    git("add", "tracked")
    assert git_state(".", 60) == GitState(commit, True)


def test_the_index_is_not_written_and_its_lock_is_no_obstacle():
    commit = make_repository()
    # A plain `git status` would now refresh the index.
    os.utime("tracked", (0, 0))
    index = Path(".git/index").read_bytes()
    assert git_state(".", 60) == GitState(commit, False)
    assert Path(".git/index").read_bytes() == index
    Path(".git/index.lock").touch()
    assert git_state(".", 60) == GitState(commit, False)


def test_there_is_no_state_without_a_repository_a_commit_or_git(monkeypatch, capfd):
    assert git_state(".", 60) is git_state("nowhere", 60) is None
    git("init", "--quiet")
    assert git_state(".", 60) is None
    make_repository()
    monkeypatch.setenv("PATH", "nowhere")
    assert git_state(".", 60) is None
    assert capfd.readouterr() == ("", "")


def test_a_git_that_hangs_leaves_the_commit_and_keeps_the_deadline():
    commit = make_repository()
    # Real git waits for ever to open this.
    os.remove(".git/index")
    os.mkfifo(".git/index")
    began = time.monotonic()
    assert git_state(".", 1) == GitState(commit, None)
    assert time.monotonic() - began < 5
