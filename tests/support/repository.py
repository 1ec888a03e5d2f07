"""A git repository in the current folder."""

from pathlib import Path

from tests.support.runs import run


def git(*words):
    settings = ["user.name=Test", "user.email=test@example.com", "commit.gpgsign=false"]
    return run("git", *(word for each in settings for word in ("-c", each)), *words).stdout.strip()


def make_repository():
    """Its one commit, which is returned, holds the file `tracked`."""
    git("init", "--quiet")
    Path("tracked").write_text("as committed")
    git("add", "tracked")
    git("commit", "--quiet", "--message=First")
    return git("rev-parse", "HEAD")
