"""Reads the text files that users write, and turns every failure into a `CannotCheck` error."""

import json
import re
import sys
import tomllib
from functools import lru_cache
from pathlib import Path
from typing import Any

from checks.core.errors import CannotCheck

STDIN = Path("-")
MAX_BYTES = 1 << 20
_BYTE_ORDER_MARK = "\ufeff"
_LINE_END = re.compile(r"\r{0,2}\n|\r")  # CR CR LF is what converting a Windows file a second time leaves
_MAX_QUOTED_CHARACTERS = 100


def read_text(path: Path, what: str, limit: int = MAX_BYTES) -> str:
    """Return a UTF-8 or UTF-16 file's text with LF line ends. The path `-` means standard input.

    `what` describes the file in an error message, for example "the description". `limit` is in bytes.
    """
    try:
        if path == STDIN:
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with path.open("rb") as file:
                data = file.read(limit + 1)
    except OSError as error:
        raise CannotCheck(f"Cannot read {what} {path}: {error.strerror}.", "Check the path.") from None
    if len(data) > limit:
        raise CannotCheck(
            f"Cannot read {what} {path}: it is larger than {limit:,} bytes.", "Check that it is the right file."
        )
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise CannotCheck(
            f"Cannot read {what} {path}: line {line_number} is neither UTF-8 nor UTF-16.", "Save the file as UTF-8."
        ) from None
    return _LINE_END.sub("\n", text).lstrip(_BYTE_ORDER_MARK)


def read_toml(path: Path) -> dict[str, Any]:
    """Return a TOML file's content. The result is cached, so the caller must not modify it."""
    text = read_text(path, "the file")
    try:
        return _parse_toml(text)
    except tomllib.TOMLDecodeError as error:
        remedy = f"Correct `{_line_of_error(text, error)[:_MAX_QUOTED_CHARACTERS]}`."
        if "Invalid value" in str(error):
            remedy += " Text goes in straight quotes, and true and false in lower case."
        raise CannotCheck(f"{path} is not valid TOML: {error}.", remedy) from None
    except RecursionError:
        raise CannotCheck(f"{path} is nested too deeply.", "Use fewer levels of arrays and inline tables.") from None


def read_setting(path: Path, *keys: str) -> Any:
    """Return the value under a path of `keys` in a TOML file, or an empty table if the file or a key is missing."""
    value: Any = read_toml(path) if path.is_file() else {}
    for key in keys:
        value = value.get(key, {}) if isinstance(value, dict) else {}
    return value


@lru_cache(maxsize=64)  # several steps read pyproject.toml, and the bot reads the message files for every event
def _parse_toml(text: str) -> dict[str, Any]:
    return tomllib.loads(text)


def _line_of_error(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Return the line that a TOML error is about. Before Python 3.14, only the error's message gives its number."""
    position = re.search(r"at line (?P<line>\d+)", str(error))
    if position:
        return text.split("\n")[int(position["line"]) - 1].strip()
    return text.rstrip().split("\n")[-1].strip()  # the error is "at end of document"
