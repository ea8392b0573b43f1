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

    def adopt_this_process(self) -> None:
        """Let this forked child write events, because it is the one that runs the tests."""
        self._pid = getpid()

    def emit(self, event: str, **fields: object) -> None:
        """Write an event, except in a forked child. A test may fork and let its child run on through pytest."""
        if getpid() == self._pid:
            self.emit_from_any_process(event, **fields)

    def emit_from_any_process(self, event: str, **fields: object) -> None:
        # One unbuffered write keeps the line whole when several processes append, and when this one crashes next.
        line = dumps({"event": event, **fields}) + "\n"
        write(self._descriptor, line.encode())
