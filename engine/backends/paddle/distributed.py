"""Collectives for tensor parallelism, through paddle.distributed."""

import os
import socket

import paddle
import psutil

from engine.backends.network import keep_collectives_on_one_interface
from engine.program.backend import Rendezvous


def join(rendezvous: Rendezvous, listener: socket.socket | None, device: str) -> None:
    """Joins the process group. Paddle reads its settings from the environment once, so each rank needs a process."""
    kind, _, gpu_index = device.partition(":")
    if kind != "cpu":
        os.environ[f"FLAGS_selected_{kind}s"] = gpu_index or "0"
    os.environ["PADDLE_DISTRI_BACKEND"] = "gloo" if kind == "cpu" else "auto"
    os.environ["PADDLE_TRAINER_ID"] = str(rendezvous.rank)
    keep_collectives_on_one_interface(rendezvous)
    if listener:
        _start_store(rendezvous.host, listener)
    _describe_store(rendezvous.host, rendezvous.port, rendezvous.ranks)
    paddle.distributed.init_parallel_env()


def _start_store(host: str, listener: socket.socket) -> None:
    """Starts Paddle's rendezvous store, and makes it accept connections on `listener` alone.

    The store always listens on every interface. So it is started on a port that nobody has been told, and its listening
    socket is at once replaced by ours, which is bound to one address.
    """
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    _describe_store(host, port, ranks=1)  # with more, the next call would wait for them
    paddle.set_flags({"FLAGS_tcp_store_using_libuv": False})  # libuv's epoll would lose track of the replaced socket
    store = paddle.base.core.create_or_get_global_tcp_store()
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (port,):
            os.dup2(listener.fileno(), connection.fd, inheritable=False)
    store.add("listener replaced", 1)  # wakes the store's thread, which was still waiting on the old socket


def _describe_store(host: str, port: int, ranks: int) -> None:
    os.environ.update(
        MASTER_ADDR=host,
        MASTER_PORT=str(port),
        PADDLE_MASTER=f"{host}:{port}",
        PADDLE_CURRENT_ENDPOINT=f"{host}:{port}",  # required, but the ranks meet through the store alone
        PADDLE_TRAINERS_NUM=str(ranks),
    )


def all_reduce(x: paddle.Tensor) -> paddle.Tensor:
    total = x.clone()
    paddle.distributed.all_reduce(total)
    return total


def all_gather(x: paddle.Tensor, widths: tuple[int, ...]) -> paddle.Tensor:
    """Concatenates the ranks' columns, where rank i has `widths[i]` of them."""
    padding = max(widths) - x.shape[1]
    if padding:  # Paddle's all_gather needs the same shape from every rank
        x = paddle.concat([x, paddle.zeros([len(x), padding])], axis=1)
    shards: list[paddle.Tensor] = []
    paddle.distributed.all_gather(shards, x)
    return paddle.concat([shard[:, :width] for shard, width in zip(shards, widths, strict=True)], axis=1)
