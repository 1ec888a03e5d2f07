"""Both directions of the protocol, through a real FIFO and real files."""

import os
import resource
import shutil
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.clock import FakeClock
from torchx_prof import json_lines, protocol
from torchx_prof.agent.channel import Channel
from torchx_prof.node.capture.agent_link import AgentLink


@pytest.fixture
def link(tmp_path):
    yield (link := AgentLink(tmp_path))
    link.close()


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def channel(link, tmp_path, clock):
    return Channel(str(tmp_path), 3, clock)


def receive_while(link, busy):
    events = []
    while busy():
        events += link.receive()
    return events + link.receive()


def test_full_fifo_does_not_block_and_delays_what_matters(link, channel):
    for step in range(5000):
        channel.send(protocol.Step(0, step))
    channel.send(closed := protocol.Closed(0, [0, 5000], None, False))
    assert 0 < len(first := link.receive()) < 5000
    channel.send(exited := protocol.Exit(5000, None))
    assert link.receive() == [protocol.Step(0, len(first)), closed, exited]


def test_a_long_note_arrives_whole_and_cannot_drive_the_terminal(link, channel, capsys):
    channel.note(text := "\x1b[2J" + "é" * 9000)
    events = link.receive()
    channel.flush()
    assert events + link.receive() == [protocol.Note(text)]
    assert capsys.readouterr().err.startswith(r"torchx-prof: rank 3: \x1b[2Jé")


@given(st.text('"\\\né\U0001f600a', min_size=1, max_size=8), st.integers(1, 3000), st.randoms())
def test_each_line_fits_one_atomic_write_and_pieces_may_come_in_any_order(unit, repeats, random):
    events = [protocol.Note(unit * repeats), protocol.Fault(unit[::-1] * repeats)]
    lines = [line for event in events for line in protocol.encode_event(event)]
    assert max(map(len, lines)) <= 4096
    random.shuffle(lines)
    decoded = list(filter(None, map(protocol.EventDecoder().decode, map(json_lines.decode, lines))))
    assert decoded in (events, events[::-1])


def test_a_message_larger_than_the_fifo_gets_out_before_the_exit(link, channel, clock):
    events = []
    clock.meanwhile = lambda: events.extend(link.receive())
    channel.send(note := protocol.Note("x" * 10**6))
    channel.drain()
    assert events + link.receive() == [note]


def test_the_exit_waits_two_seconds_at_most_for_a_supervisor_that_does_not_read(channel, clock):
    channel.send(protocol.Note("x" * 10**6))
    began = clock.now
    channel.drain()
    assert clock.now - began == pytest.approx(2, abs=0.01)


def test_threads_neither_lose_nor_double_a_message(link, channel):
    def send(name):
        for number in range(300):
            channel.send(protocol.Note(f"{name} {number} " + "x" * (number % 50 == 0) * 9000))
            channel.flush()

    threads = [threading.Thread(target=send, args=(name,)) for name in "abcd"]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        events = receive_while(link, lambda: any(thread.is_alive() for thread in threads))
    finally:
        sys.setswitchinterval(interval)
    while channel.flush() and (more := link.receive()):
        events += more
    for name in "abcd":
        assert [int(e.text.split()[1]) for e in events if e.text[0] == name] == list(range(300))


def test_a_signal_handler_that_sends_in_the_middle_of_a_send_doubles_nothing(link, channel, monkeypatch):
    def write_then_handle_a_signal(fd, line):
        monkeypatch.undo()
        os.write(fd, line)
        channel.send(protocol.Note("from the handler"))

    monkeypatch.setattr(os, "write", write_then_handle_a_signal)
    channel.send(protocol.Note("first"))
    assert [event.text for event in link.receive()] == ["first", "from the handler"]


def test_long_messages_of_several_processes_do_not_mix(link, tmp_path):
    source = """if True:
        import os, sys
        from torchx_prof import protocol
        from torchx_prof.agent.channel import Channel
        channel = Channel(sys.argv[1], 0)
        channel.send(protocol.Note(str(os.getpid()) * 50_000))
        while channel._unsent:
            channel.drain()
    """
    senders = [subprocess.Popen([sys.executable, "-c", source, tmp_path]) for _ in range(3)]
    events = receive_while(link, lambda: None in [sender.poll() for sender in senders])
    assert {e.pid: e.text for e in events} == {sender.pid: str(sender.pid) * 50_000 for sender in senders}


@pytest.mark.parametrize(
    "line",
    [b"noise", b"{", b'{"event": "new"}', b'{"event": "exit"}', b'{"event": "progress", "steps": "1"}'],
)
def test_a_line_that_is_no_event_is_passed_over(link, channel, tmp_path, line):
    (tmp_path / protocol.EVENTS).write_bytes(line + b"\n")
    channel.send(protocol.Loaded())
    assert link.receive() == [protocol.Loaded()]


def test_orders_of_any_length_reach_every_agent_even_a_late_one(link, channel, tmp_path):
    assert (channel.stop_reason(), channel.abandoned(), channel.released()) == (None, False, False)
    windows = [protocol.AddWindow(number, number, number + 1) for number in range(12)]
    for order in (*windows, protocol.Stop("é" * 10**5), protocol.Abandon(), protocol.Release()):
        link.send(order)
    for each in (channel, Channel(str(tmp_path), 0)):
        assert (each.stop_reason(), each.abandoned(), each.released()) == ("é" * 10**5, True, True)
        assert each.added_windows() == windows


@pytest.mark.parametrize("room", [0, 5])
def test_a_stop_order_gets_through_a_full_disk(link, channel, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        link.send(protocol.Stop("the time limit is near"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert channel.stop_reason() == "the job is ending"


def test_an_order_that_could_not_be_written_is_tried_again(link, channel, tmp_path):
    (tmp_path / protocol.ORDERS).rmdir()
    link.send(protocol.Release())
    assert not channel.released()
    (tmp_path / protocol.ORDERS).mkdir()
    link.receive()
    assert channel.released()


def test_a_deleted_scratch_folder_stops_the_agent(channel, tmp_path):
    shutil.rmtree(tmp_path)
    assert (channel.stop_reason(), channel.abandoned()) == ("the scratch folder was deleted", True)
