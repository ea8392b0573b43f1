"""Finds the network interface that a collective library should use."""

import socket

import psutil

from engine.program.backend import Meeting


def interface_towards(meeting: Meeting) -> str | None:
    """Returns the name of the interface through which this host reaches the first rank."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:  # connecting picks a route, and sends nothing
        probe.connect((meeting.host, meeting.port))
        local_address = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == local_address for address in addresses):
            return name
    return None
