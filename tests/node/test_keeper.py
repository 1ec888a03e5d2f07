"""A keeper that the supervisor gives up on leaves without a word: its output is the job's log."""

import os
import select
import socket
import subprocess

import pytest

from torchx_prof.host.runtime import python_command

MOMENTS = ["before it connects", "unaccepted", "unread", "read", "before its orders", "in its orders"]


def hang_up(listener, moment):
    with listener:
        assert select.select([listener], [], [], 60)[0]
        if moment == "unaccepted":
            return
        link, _ = listener.accept()
    with link, link.makefile("rb") as lines:
        assert select.select([link], [], [], 60)[0]
        if moment == "unread":
            return
        assert b"environment" in lines.readline()
        if moment.endswith("orders"):
            socket.send_fds(link, [b"."], [0])
        if moment == "in its orders":
            link.sendall(b'{"command": ["ech')


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_keeper_that_is_given_up_on_leaves_quietly(moment):
    address = f"test-{os.urandom(12).hex()}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{address}")
    listener.listen()
    if moment == "before it connects":
        listener.close()
    command = python_command("node.keeper", address, bare=True)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as keeper:
        if moment != "before it connects":
            hang_up(listener, moment)
        assert keeper.communicate(timeout=60)[0] == ""
    assert keeper.returncode == 0
