"""Reads the values of flags that argparse has no type for."""

import json
import re
from argparse import ArgumentTypeError
from fractions import Fraction

_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?([kmgt])(i?b?)", re.IGNORECASE | re.ASCII)


def quantity(text: str) -> int:
    """As in vLLM, 8k is 8,000 and 8K is 8,192. 8KB and 8KiB mean what they say."""
    if found := _QUANTITY.fullmatch(text.strip()):
        number, prefix, rest = found.groups()
        binary = "i" in rest.lower() or (prefix.isupper() and not rest)
        return int(Fraction(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1))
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
    listed = json_value(text) if text.lstrip().startswith("[") else [text]
    assert isinstance(listed, list)
    return [_origin(str(entry)) for entry in listed]


def _origin(text: str) -> str:
    """Returns the origin as a browser spells it in its Origin header, since the two are compared as strings."""
    text = text.strip().lower()
    if text in ("*", "null"):  # a page that was opened from a file has the origin "null"
        return text
    parts = re.fullmatch(r"([a-z][a-z\d+.-]*)://([a-z\d_.-]+|\[[a-f\d:.]+\])(:\d+)?/?", text, re.ASCII)
    if not parts:
        raise ArgumentTypeError(
            f"{text!r} is not an origin; expected *, or a scheme and a host with no path, such as https://example.com"
        )
    scheme, host, port = parts.groups("")
    is_default_port = (scheme, port) in (("http", ":80"), ("https", ":443"))
    return f"{scheme}://{host}{'' if is_default_port else port}"
