"""Decodes Python source files."""

import io
import tokenize
from pathlib import Path


def read_source(path: Path) -> str:
    """Source code, for scanning only: an odd byte changes no line number, and a file that is gone has no lines."""
    try:
        return decode_source(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError):
        return ""


def decode_source(content: bytes) -> str:
    """Unlike `importlib.util.decode_source`, this keeps the line ends, by which git counts lines, and never fails."""
    try:
        return content.decode(source_encoding(content), errors="replace")
    except (LookupError, UnicodeError):  # the file declares a codec that is not for text
        return content.decode(errors="replace")


def source_encoding(content: bytes) -> str:
    """Returns the encoding that a Python file declares, which is UTF-8 by default."""
    try:
        return tokenize.detect_encoding(io.BytesIO(content).readline)[0]
    except SyntaxError:
        return "utf-8-sig"
