"""Applies an extractor to Python source code, in the Python that runs `checks` or in the project's.

An extractor is a function in a neighbouring script that takes source code, parses it, and returns facts about it which
can be written as JSON. No extractor runs the code that it reads.

`python paddock_checks_extract.py MODULE FUNCTION` reads a JSON list of sources from standard input, and prints a JSON
list of their facts. Like the extractors, it runs on Python 3.8 or later and imports nothing from `checks`.
"""

from __future__ import annotations

import json
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TypeVar

Facts = TypeVar("Facts")


def try_extract(extractor: Callable[[str], Facts], source: str) -> Facts | None:
    """Return the extractor's facts about `source`, or None if this Python cannot parse it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the parser warns about the source's invalid escape sequences
            return extractor(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two mean that it is nested too deeply
        return None


def main() -> None:
    module_name, function_name = sys.argv[1:]
    sys.path.append(str(Path(__file__).parent))  # `python -I` leaves the script's own folder off the path
    extractor = getattr(import_module(module_name), function_name)
    sources = json.load(sys.stdin)
    json.dump([try_extract(extractor, source) for source in sources], sys.stdout)


if __name__ == "__main__":
    main()
