"""Chooses the network interface that a collective library uses."""

import os
import socket

import psutil

from engine.program.backend import Rendezvous


def _interface_towards(rendezvous: Rendezvous) -> str | None:
    """Returns the name of the interface through which this host reaches the first rank."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:  # connecting picks a route, and sends nothing
        probe.connect((rendezvous.host, rendezvous.port))
        local_address = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == local_address for address in addresses):
            return name
    return None


def keep_collectives_on_one_interface(rendezvous: Rendezvous) -> None:
    """Left alone, gloo and NCCL listen on the host's outward interface even when all ranks share the host."""
    if interface := _interface_towards(rendezvous):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
