"""Runs the demo, and follows the manual's three walks as they stand there.

A comment before a block says what the prose tells the reader: that the command `keeps running` in the first
terminal, or that it `exits with 1`. The comment `Ctrl-C` ends the command in the first terminal.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.needs import ROOT
from tests.support.cluster import eventually
from tests.support.runs import BIN, WAIT_S, run, source_line
from torchx_prof import load_report

EXAMPLE = ROOT / "examples" / "classifier.py"
STEP = re.compile(r"<!-- (Ctrl-C) -->|(?:<!-- ([^\n]*) -->\n)?```(sh|console)\n(.*?)```", re.DOTALL)
# What must be as shown, or else a figure.
FIGURE = re.compile(
    r"(^\d+ |[Rr]anks? [\d-]+|classifier\.py:\d+|in step \d+|window \d+|code \d+|node1)"
    r"|[+-]?\d[\d,.]*(?: [mun]?s\b)?"
)
# What chance adds to a line, or takes from it.
BY_CHANCE = re.compile(
    r" \(steps? [^)]* left out[^)]*\)|, (?:forward|backward|optimizer|gc|other) \d+%|(?<=job classifier-)\w+"
    r"| The mean step is .*"
)


@pytest.fixture(autouse=True)
def clone(as_a_user):
    for name in ("examples", "scripts"):
        Path(name).symlink_to(ROOT / name)
    Path(".venv").symlink_to(BIN.parent)
    yield
    eventually(lambda: not still_running())


def still_running():
    here, found = os.getcwd(), []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "cwd") == here and process.name != str(os.getpid()):
                found.append((process / "cmdline").read_text())
    return found


def words_of(line):
    line = re.sub(rf"(?<= ){re.escape(socket.gethostname())}(?=[ :]|$)", "node1", line)
    line = BY_CHANCE.sub("", line).replace(" times as long", "% longer")
    return FIGURE.sub(lambda match: match[1] or "#", line).split()


def lacking(shown, printed):
    """The lines shown that were not printed, in that order. Any others may come between."""
    rest = list(map(words_of, printed.splitlines()))
    missing = []
    for line in filter(None, shown):
        if (words := words_of(line)) in rest:
            del rest[: rest.index(words) + 1]
        else:
            missing.append(line)
    return missing


def check(command, shown, code, job):
    """While a job runs, the reader looks again until it has got that far."""
    tries = []

    def is_as_shown():
        done = run("bash", "-euc", f"exec 2>&1\n{command}", code=None)
        tries.append(done.stdout)
        return done.returncode == code and not lacking(shown, done.stdout)

    if job is None or " capture " in command:
        matches = is_as_shown()
    else:
        matches = False
        with contextlib.suppress(AssertionError):
            matches = eventually(lambda: job.poll() is not None or is_as_shown()) and job.poll() is None
    last = "".join(tries[-1:])
    print(f"$ {command}\n{last}")
    assert matches, f"{command} should exit with {code}, and lacks {lacking(shown, last)}"


@contextlib.contextmanager
def first_terminal(command):
    with subprocess.Popen(["bash", "-euc", f"exec {command}"], start_new_session=True) as job:
        try:
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGINT)
            job.wait(WAIT_S)


def follow(page):
    job = None
    with contextlib.ExitStack() as running:
        for interrupt, remark, language, text in STEP.findall((ROOT / "docs" / page).read_text()):
            assert remark in ("", "keeps running", "exits with 1")
            if interrupt:
                running.close()
                job = None
            elif remark == "keeps running":
                job = running.enter_context(first_terminal(text))
            else:
                command, *shown = text.removeprefix("$ ").splitlines() if language == "console" else [text]
                check(command, shown, int(remark == "exits with 1"), job)
        assert job is None, "the walk leaves its job running"


def test_only_figures_may_differ_from_what_a_walk_shows():
    shown = (
        "Rank 1 on node1 holds up the others by 9.5 ms a step (8%) at examples/classifier.py:46 in download."
    )
    assert lacking([shown], shown.replace("9.5 ms", "1.20 s").replace("8%", "97%")) == []
    for right, wrong in (("Rank 1", "Rank 0"), (":46", ":47"), ("download", "read_cache")):
        assert lacking([shown], shown.replace(right, wrong)) == [shown]


def test_the_demo_names_the_rank_the_phase_the_line_and_the_saving():
    assert not re.search(r"import.*torchx_prof|from torchx_prof|nvtx|record_function", EXAMPLE.read_text())
    done = run("scripts/demo.sh")
    *lines, verdict, page = done.stdout.splitlines()
    source = f"examples/{source_line(EXAMPLE, 'time.sleep', 'download')}"
    assert re.fullmatch(rf"Verdict: Rank 1 on \S+ holds up the others .* in `data` at {source}\.", verdict)
    assert any(line.startswith("  Fixing this alone saves ") for line in lines)
    assert done.stderr == ""
    page = Path(page.removeprefix("Page: "))
    assert page.is_file() and ", nsys, " in load_report(page.parent).scope


def test_my_job_is_slow():
    follow("my-job-is-slow.md")
    fixed = load_report("prof-runs/fixed")
    assert fixed.complete and "download" not in str(fixed)
    assert [f.text for f in fixed.findings if f.kind == "straggler" and f.where.phase == "data"] == []


def test_my_job_got_slow():
    follow("my-job-got-slow.md")


def test_my_job_hangs():
    follow("my-job-hangs.md")
