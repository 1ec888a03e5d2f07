import json
import os

import pytest

from torchx_prof import protocol
from torchx_prof.agent.channel import Channel


@pytest.fixture
def read(tmp_path):
    os.mkfifo(tmp_path / protocol.EVENTS)
    fifo = os.open(tmp_path / protocol.EVENTS, os.O_RDWR | os.O_NONBLOCK)
    yield lambda: os.read(fifo, 2**20).splitlines()
    os.close(fifo)


def test_full_fifo_does_not_block_and_delays_what_matters(tmp_path, read):
    channel = Channel(str(tmp_path), 0)
    for step in range(5000):
        channel.send("step", window=0, step=step)
    channel.send("closed", window=0)
    assert 0 < len(read()) < 5000
    channel.send("exit")
    assert [json.loads(line)["event"] for line in read()] == ["step", "closed", "exit"]


def test_long_note_fits_one_atomic_write_and_cannot_drive_the_terminal(tmp_path, read, capsys):
    Channel(str(tmp_path), 3).note("\x1b[2J" + "é" * 9000)
    (line,) = read()
    assert len(line) < 4096 and json.loads(line)["text"].startswith("\x1b[2Jé")
    assert capsys.readouterr().err.startswith(r"torchx-prof: rank 3: \x1b[2Jé")
