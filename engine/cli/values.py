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
