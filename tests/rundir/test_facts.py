import errno
import os

import pytest

from torchx_prof.rundir import claim
from torchx_prof.rundir.facts import GitState, RunFacts, add_facts, command_text
from torchx_prof.rundir.folder import RunDir
from torchx_prof.rundir.held import run_key
from torchx_prof.rundir.manifest import new_manifest

LAUNCHED = new_manifest("id", "name", 2, {}, {"python": "3.10", "torchx": "0.7"}, "a.py", {"commit": "aaa"})


@pytest.fixture
def run(tmp_path):
    claim.claim(RunDir(tmp_path), LAUNCHED)
    return lambda: RunDir(tmp_path)


def test_the_jobs_versions_replace_the_launchers_and_the_run_stays_the_same(run):
    key = run_key(run())
    add_facts(run().attempt(0), command=None, versions={"python": "3.12", "torch": "2.6"})
    facts = RunFacts.from_manifest(run().manifest)
    assert facts == RunFacts("a.py", GitState("aaa"), {"python": "3.12", "torchx": "0.7", "torch": "2.6"})
    assert run_key(run()) == key
    assert claim.claim(run(), LAUNCHED) is False


def test_each_attempt_keeps_its_own_facts(run):
    for attempt, commit in enumerate(["bbb", "bbb", "ccc", "ccc", "ddd"]):
        add_facts(run().attempt(attempt), versions={"torch": commit})
        add_facts(run().attempt(attempt), git={"commit": commit, "dirty": False})
    found = [RunFacts.from_manifest(run().manifest, attempt) for attempt in (0, 1, 2, 3, 4, None)]
    expected = ["bbb", "bbb", "ccc", "ccc", "ddd", "ddd"]
    assert [facts.git.commit for facts in found] == [facts.versions["torch"] for facts in found] == expected
    assert len(run().manifest["earlier"]) == 2


@pytest.mark.parametrize("value", [None, 3, [3], {"commit": 3}, [{"since_attempt": "0"}]])
def test_damaged_facts_are_unknown(value):
    manifest = dict.fromkeys(["command", "git", "versions", "earlier", "since_attempt"], value)
    assert RunFacts.from_manifest(manifest, 0).labelled() == {}


def test_a_reader_on_nfs_outlives_the_rewrite(run, monkeypatch):
    key, read = run_key(run()), os.read

    def stale_once(*args):
        monkeypatch.setattr(os, "read", read)
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(os, "read", stale_once)
    assert run_key(run()) == key


def test_roles_are_named_only_where_their_commands_differ():
    assert command_text({"a": ["x", "y z"], "b": ["x", "y z"]}) == "x 'y z'"
    assert command_text({"a": ["x"], "b": ["y"]}) == "a: x; b: y"
