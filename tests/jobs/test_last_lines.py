"""What a rank prints last reaches `torchx run -s local_cwd`."""

import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from torchx.runner import get_runner
from torchx.schedulers import streams

from tests.support.cluster import eventually
from tests.support.runs import LIGHT, WAIT_S
from torchx_prof import Job

JOB = ["-j", "1x2", "--steps=3:6", "--out=run", "--", *LIGHT]


@pytest.fixture
def slow_copy(monkeypatch):
    """torchx's own copying thread, with longer naps, so that a line nobody waits for is likely to miss."""
    monkeypatch.setattr(streams, "time", SimpleNamespace(sleep=lambda _: time.sleep(0.5)))


def test_torchx_has_copied_the_report_before_the_job_ends(slow_copy, tmp_path):
    with get_runner() as runner:
        runner.run_component("prof.component", JOB, "local_cwd", cfg={"log_dir": str(tmp_path / "logs")})
        eventually(Path("run/attempt-0/end.json").exists)
        # Not through the runner, whose first look at an ended job finishes the copy.
        eventually(lambda: Job("run").status().ended)
        copied = [log.read_text() for log in tmp_path.glob("logs/**/combined.log")]
    assert sorted(text.count("torchx-prof: as a page") for text in copied) == [0, 1]


def test_a_copy_that_has_stopped_does_not_hold_the_job(monkeypatch):
    monkeypatch.setattr(streams.Tee, "write", lambda self, data: len(data))
    with get_runner() as runner:
        runner.run_component("prof.component", JOB, "local_cwd")
        eventually(Path("run/attempt-0/end.json").exists)
        assert Job("run").wait(WAIT_S).state == "SUCCEEDED"
