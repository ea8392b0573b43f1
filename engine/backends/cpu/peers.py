"""Connects a native machine to the other ranks: by shared memory on one host, and otherwise by TCP."""

import hmac
import mmap
import os
import socket
from contextlib import ExitStack

import numpy as np

from engine.backends.cpu.abi import structs
from engine.backends.cpu.machine import Machine
from engine.program.backend import Rendezvous

_CONNECT_SECONDS = 60
_GREETING_SECONDS = 5
_RANK_BYTES = 4


def join(machine: Machine, rendezvous: Rendezvous, listener: socket.socket | None) -> ExitStack:
    """Returns what must stay open while the machine runs."""
    with ExitStack() as held:
        peers = structs.Peers(rank=rendezvous.rank, ranks=rendezvous.ranks)
        if rendezvous.shared_file is None:
            links = _accept(rendezvous, listener, held) if listener else {0: _connect(rendezvous, held)}
            for link in links.values():
                link.setblocking(True)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            descriptors = [links[rank].fileno() if rank in links else -1 for rank in range(rendezvous.ranks)]
            peers.sockets = machine.constant(descriptors, np.int32)
        else:
            size = machine.library.engine_shared_bytes(rendezvous.ranks)
            os.ftruncate(rendezvous.shared_file, size)
            memory = held.enter_context(mmap.mmap(rendezvous.shared_file, size))
            peers.memory = np.frombuffer(memory, np.uint8).ctypes.data
        machine.library.engine_join(machine.handle, peers)
        return held.pop_all()


def _connect(rendezvous: Rendezvous, held: ExitStack) -> socket.socket:
    link = held.enter_context(socket.create_connection((rendezvous.host, rendezvous.port), _CONNECT_SECONDS))
    link.sendall(rendezvous.key + rendezvous.rank.to_bytes(_RANK_BYTES))
    return link


def _accept(rendezvous: Rendezvous, listener: socket.socket, held: ExitStack) -> dict[int, socket.socket]:
    """A caller that does not know the key is dropped."""
    links: dict[int, socket.socket] = {}
    listener.settimeout(_CONNECT_SECONDS)
    while len(links) < rendezvous.ranks - 1:
        link, _ = listener.accept()
        link.settimeout(_GREETING_SECONDS)
        try:
            greeting = link.recv(len(rendezvous.key) + _RANK_BYTES, socket.MSG_WAITALL)
        except OSError:
            greeting = b""
        if hmac.compare_digest(greeting[:-_RANK_BYTES], rendezvous.key):
            links[int.from_bytes(greeting[-_RANK_BYTES:])] = held.enter_context(link)
        else:
            link.close()
    return links
