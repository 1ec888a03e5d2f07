"""This host's name, and a port for the ranks to meet on."""

from __future__ import annotations

import socket

# Below the ephemeral range, where an outgoing connection could take it first, and below torch's 29400.
_FIRST, _SLOTS, _STRIDE = 20000, 2300, 4


def host_name() -> str:
    return socket.gethostname().partition(".")[0]


def port_for(number: int) -> int:
    """Jobs with different numbers get different ports, without asking anyone."""
    return _FIRST + number % _SLOTS * _STRIDE


def free_port(number: int, count: int = 1) -> int:
    """The first of `count` ports in a row that nothing on this host listens on."""
    ports = (port_for(number + skipped * 101) for skipped in range(50))
    return next((port for port in ports if all(map(_is_free, range(port, port + count)))), port_for(number))


def _is_free(port: int) -> bool:
    try:
        with socket.socket() as probe:
            probe.bind(("", port))
    except OSError:
        return False
    return True
