"""Reads the values of flags: the types that argparse lacks, and which flags were given."""

import json
import re
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?([kmgt])(i?b?)", re.IGNORECASE | re.ASCII)
_EXPONENT_OF_PREFIX = {"k": 1, "m": 2, "g": 3, "t": 4}
_ORIGIN = re.compile(r"([a-z][a-z\d+.-]*)://([a-z\d_.-]+|\[[a-f\d:.]+\])(:\d+)?/?", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def given_values(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Returns the values of the named flags. A flag whose default is SUPPRESS is left out unless it was given."""
    return {name: vars(arguments)[name] for name in names if name in arguments}


def quantity(text: str) -> int:
    """Reads a whole number with an optional unit. As in vLLM, 8k is 8,000 and 8K is 8,192; 8KB and 8KiB work too."""
    match = _QUANTITY.fullmatch(text.strip())
    if match:
        number, prefix, suffix = match.groups()
        is_binary = "i" in suffix.lower() or (prefix.isupper() and not suffix)
        base: int = 1024 if is_binary else 1000
        return int(Fraction(number) * base ** _EXPONENT_OF_PREFIX[prefix.lower()])
    try:
        return int(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a whole number, such as 4096, 4K or 2GB") from None


def json_value(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"{text!r:.200} is not JSON ({error}); in a shell, put it in single quotes") from None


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
