"""Reads the text files that users write."""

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


def read_text(path: Path, what: str, limit: int = MAX_BYTES) -> str:
    """The file, or standard input for `-`, with LF line ends. `what` names it in an error."""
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
        line = data.count(b"\n", 0, error.start) + 1
        raise CannotCheck(
            f"Cannot read {what} {path}: line {line} is neither UTF-8 nor UTF-16.", "Save it as UTF-8."
        ) from None
    return re.sub(r"\r{0,2}\n|\r", "\n", text).lstrip("\ufeff")


def read_toml(path: Path) -> dict[str, Any]:
    """The result is shared, and must not be changed."""
    text = read_text(path, "the file")
    try:
        return _parsed(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = (text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]).strip()
        hint = " Text goes in straight quotes, and true and false in lower case." * ("Invalid value" in str(error))
        raise CannotCheck(f"{path} is not valid TOML: {error}.", f"Correct `{line[:100]}`.{hint}") from None
    except RecursionError:
        raise CannotCheck(f"{path} is nested too deeply.", "Flatten it.") from None


def read_setting(path: Path, *keys: str) -> Any:
    """What a TOML file holds under `keys`, or an empty table if the file or one of them is absent."""
    value: Any = read_toml(path) if path.is_file() else {}
    for key in keys:
        value = value.get(key, {}) if isinstance(value, dict) else {}
    return value


@lru_cache(maxsize=32)  # several steps read pyproject.toml, and the bot reads the same words at each event
def _parsed(text: str) -> dict[str, Any]:
    return tomllib.loads(text)
