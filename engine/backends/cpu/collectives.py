"""Connects the kernels' collectives to the other ranks: through shared memory on one host, and otherwise over TCP."""

import hmac
import mmap
import os
import socket
from contextlib import ExitStack

import numpy as np

from engine.backends.cpu.abi import structs
from engine.backends.cpu.context import NativeContext
from engine.program.backend import Rendezvous

_CONNECT_SECONDS = 60
_HANDSHAKE_SECONDS = 5
_RANK_BYTES = 4  # a handshake is the rendezvous key, followed by the rank in this many bytes


def connect_ranks(context: NativeContext, rendezvous: Rendezvous, listener: socket.socket | None) -> ExitStack:
    """Sets up the context's communicator, and returns the sockets or the mapping, which must outlive the last step."""
    with ExitStack() as resources:
        communicator = structs.Communicator(rank=rendezvous.rank, world_size=rendezvous.ranks)
        if rendezvous.shared_file is None:
            descriptors = _open_sockets(rendezvous, listener, resources)
            communicator.sockets = context.constant(descriptors, np.int32)
        else:
            size = context.library.engine_shared_memory_bytes(rendezvous.ranks)
            os.ftruncate(rendezvous.shared_file, size)
            memory = resources.enter_context(mmap.mmap(rendezvous.shared_file, size))
            communicator.shared_memory = np.frombuffer(memory, np.uint8).ctypes.data
        context.library.engine_set_communicator(context.handle, communicator)
        return resources.pop_all()


def _open_sockets(rendezvous: Rendezvous, listener: socket.socket | None, resources: ExitStack) -> list[int]:
    """Returns the descriptor of the socket to each rank, or -1 where there is no direct connection."""
    if listener:
        connections = _accept_other_ranks(rendezvous, listener, resources)
    else:
        connections = {0: _connect_to_first_rank(rendezvous, resources)}
    for connection in connections.values():
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return [connections[rank].fileno() if rank in connections else -1 for rank in range(rendezvous.ranks)]


def _connect_to_first_rank(rendezvous: Rendezvous, resources: ExitStack) -> socket.socket:
    address = rendezvous.host, rendezvous.port
    connection = resources.enter_context(socket.create_connection(address, _CONNECT_SECONDS))
    connection.sendall(rendezvous.key + rendezvous.rank.to_bytes(_RANK_BYTES))
    return connection


def _accept_other_ranks(
    rendezvous: Rendezvous, listener: socket.socket, resources: ExitStack
) -> dict[int, socket.socket]:
    """Waits for every other rank to connect. A client that does not send the key is disconnected."""
    connections: dict[int, socket.socket] = {}
    listener.settimeout(_CONNECT_SECONDS)
    while len(connections) < rendezvous.ranks - 1:
        connection, _ = listener.accept()
        connection.settimeout(_HANDSHAKE_SECONDS)
        try:
            handshake = connection.recv(len(rendezvous.key) + _RANK_BYTES, socket.MSG_WAITALL)
        except OSError:
            handshake = b""
        if hmac.compare_digest(handshake[:-_RANK_BYTES], rendezvous.key):
            rank = int.from_bytes(handshake[-_RANK_BYTES:])
            connections[rank] = resources.enter_context(connection)
        else:
            connection.close()
    return connections
