"""Reads the values of flags: origins for CORS, and which flags were given."""

import re
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable
from typing import Any

from engine.config.flags import json_value

_ORIGIN = re.compile(r"([a-z][a-z\d+.-]*)://([a-z\d_.-]+|\[[a-f\d:.]+\])(:\d+)?/?", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def given_values(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Returns the values of the named flags. A flag whose default is SUPPRESS is left out unless it was given."""
    return {name: vars(arguments)[name] for name in names if name in arguments}


def origins(text: str) -> list[str]:
    """Reads one origin, or a JSON list of origins as vLLM takes them."""
    if not text.lstrip().startswith("["):
        return [_normalize_origin(text)]
    entries = json_value(text)
    assert isinstance(entries, list)
    return [_normalize_origin(str(entry)) for entry in entries]


def _normalize_origin(text: str) -> str:
    """Returns the origin as a browser spells it in its Origin header, since the two are compared as strings."""
    text = text.strip().lower()
    if text in ("*", "null"):  # a page that was opened from a file has the origin "null"
        return text
    match = _ORIGIN.fullmatch(text)
    if not match:
        raise ArgumentTypeError(
            f"{text!r} is not an origin; expected *, or a scheme and a host with no path, such as https://example.com"
        )
    scheme, host, port = match.groups("")
    if port == _DEFAULT_PORTS.get(scheme):
        port = ""
    return f"{scheme}://{host}{port}"
