"""Reads a CI job's log."""

import re
from collections import deque
from typing import BinaryIO

from checks.model.joblog import LogLine

_DRESS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|^\ufeff?\d{4}-\d\d-\d\dT[\d:.]+Z ")


def read_log(log: BinaryIO) -> list[LogLine]:
    tail: deque[tuple[int, bytes]] = deque(maxlen=5000)
    number, whole = 0, True
    while piece := log.readline(2000):
        if whole:
            tail.append((number := number + 1, piece))
        whole = piece.endswith(b"\n")
    return [LogLine(number, _DRESS.sub("", raw.decode(errors="replace")).rstrip()) for number, raw in tail]
