"""Sums and gathers across ranks, with paddle.distributed."""

import os
import socket

import paddle

from engine.backends.network import interface_towards
from engine.program.backend import Meeting


def join(meeting: Meeting, listener: socket.socket | None, device: str) -> None:
    """Paddle takes its settings from the environment, and only once: a rank has a process to itself."""
    kind, _, card = device.partition(":")
    address = f"{meeting.host}:{meeting.port}"
    os.environ.update(
        {} if kind == "cpu" else {f"FLAGS_selected_{kind}s": card or "0"},
        MASTER_ADDR=meeting.host,
        MASTER_PORT=str(meeting.port),
        PADDLE_MASTER=address,
        PADDLE_CURRENT_ENDPOINT=address,  # required, but the ranks meet through the master alone
        PADDLE_TRAINER_ID=str(meeting.rank),
        PADDLE_TRAINERS_NUM=str(meeting.ranks),
        PADDLE_DISTRI_BACKEND="gloo" if kind == "cpu" else "auto",
    )
    if interface := interface_towards(meeting):  # gloo would take whatever the host's name resolves to
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if listener:
        listener.close()  # Paddle's store listens there instead
    paddle.distributed.init_parallel_env()


def all_reduce(x: paddle.Tensor) -> paddle.Tensor:
    total = x.clone()
    paddle.distributed.all_reduce(total)
    return total


def gather(x: paddle.Tensor, widths: tuple[int, ...]) -> paddle.Tensor:
    """Every rank must give the same shape."""
    shares: list[paddle.Tensor] = []
    padding = max(widths) - x.shape[1]
    paddle.distributed.all_gather(shares, paddle.concat([x, paddle.zeros([len(x), padding])], axis=1) if padding else x)
    return paddle.concat([share[:, :width] for share, width in zip(shares, widths, strict=True)], axis=1)
