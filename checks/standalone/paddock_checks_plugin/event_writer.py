"""Appends events to the file that `checks` follows during a run. `protocol.Event` describes them."""

from __future__ import annotations

import os

# These functions are imported by name, since tests may monkeypatch them in their modules.
from json import dumps
from os import getpid, write
from pathlib import Path

from .protocol import EVENTS_FILE


class EventWriter:
    def __init__(self, run_folder: Path) -> None:
        self._descriptor = os.open(run_folder / EVENTS_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._pid = getpid()
        self._waiting: list[dict[str, object]] = []

    def adopt_this_process(self) -> None:
        """Let this forked child write events, because it is the one that runs the tests."""
        self._pid = getpid()

    def emit(self, event: str, **fields: object) -> None:
        """Write an event, except in a forked child. A test may fork and let its child run on through pytest."""
        self.emit_with_next(event, **fields)
        events, self._waiting = self._waiting, []
        if getpid() == self._pid:
            self._write(events)

    def emit_with_next(self, event: str, **fields: object) -> None:
        """Keep an event until the next `emit`. A write takes a noticeable share of the time of a very quick test."""
        self._waiting.append({"event": event, **fields})

    def emit_from_any_process(self, event: str, **fields: object) -> None:
        self._write([{"event": event, **fields}])

    def _write(self, events: list[dict[str, object]]) -> None:
        # One unbuffered write keeps the line whole when several processes append, and when this one crashes next.
        write(self._descriptor, dumps(events).encode() + b"\n")
