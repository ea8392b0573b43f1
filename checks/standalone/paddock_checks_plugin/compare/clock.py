"""Moves the time of day that Python code sees, to show whether a result depends on the date.

Libraries such as time-machine do this more thoroughly, but the project's environment need not have them. Nothing here
is ever undone, so it is only for a process that is about to be thrown away.
"""

from __future__ import annotations

import ctypes
import datetime
import gc
import time
from typing import Any


def shift_clock(seconds: float) -> None:
    real_time = time.time

    def shifted_time() -> float:
        return real_time() + seconds

    def now(cls: Any, tz: datetime.tzinfo | None = None) -> Any:
        return cls.fromtimestamp(shifted_time(), tz)

    def utcnow(cls: Any) -> Any:
        return now(cls, datetime.timezone.utc).replace(tzinfo=None)

    def today(cls: Any) -> Any:
        return cls.fromtimestamp(shifted_time())

    time.time = shifted_time
    time.time_ns = lambda: int(shifted_time() * 1e9)
    _replace_class_methods(datetime.datetime, now=now, utcnow=utcnow)
    _replace_class_methods(datetime.date, today=today)


def _replace_class_methods(cls: type, **functions: Any) -> None:
    """Modules have imported the class by name, so it is edited in place. A built-in class does not allow `setattr`."""
    (attributes,) = gc.get_referents(vars(cls))
    for name, function in functions.items():
        attributes[name] = classmethod(function)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))
