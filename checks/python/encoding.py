"""Decodes the project's files without changing their line ends, so that line numbers stay those of git."""

import io
import tokenize
from pathlib import Path

_PYTHON_SUFFIXES = (".py", ".pyi")
_UNREADABLE_LINE = "\N{REPLACEMENT CHARACTER}"


def read_source(path: Path) -> str:
    """Return the text of a file in any language. A file that was deleted has no text."""
    try:
        content = path.read_bytes()
    except (FileNotFoundError, IsADirectoryError):
        return ""
    if path.suffix in _PYTHON_SUFFIXES:
        return decode_source(content)
    return content.decode("utf-8-sig", errors="replace")


def decode_source(content: bytes) -> str:
    """Return the text of a Python file.

    No encoding is guessed for a file whose encoding Python rejects, and it is no error either, since projects keep such
    files as test data. All its lines are marked as unreadable, so it is treated like a file with a syntax error.
    """
    try:
        return content.decode(source_encoding(content), errors="replace")
    except (SyntaxError, LookupError, UnicodeError):
        return "\n".join(_UNREADABLE_LINE if line.strip() else "" for line in content.split(b"\n"))


def source_encoding(content: bytes) -> str:
    """Return the encoding that a Python file declares, or else UTF-8. Raise SyntaxError if it is invalid."""
    return tokenize.detect_encoding(io.BytesIO(content).readline)[0]
