"""A stream of bytes as blocks of whole lines. It is read once, and never sought."""

import codecs
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from string import ascii_letters
from typing import BinaryIO, NamedTuple

from checks.core.errors import CannotCheck

_BLOCK = 1 << 18
_HEAD, _TAIL = 1200, 600  # the bytes that are kept of a long line
_GZIP, _ZIP = b"\x1f\x8b\x08", b"PK\x03\x04"
_GZIP_FORMAT = 16 + zlib.MAX_WBITS
_NEITHER_LETTER_NOR_CR = bytes(set(range(128)) - set(f"{ascii_letters}\r".encode()))


class Block(NamedTuple):
    first: int  # the number of its first line
    lines: int
    data: bytes  # the lines, with LF between them and none at the end


def blocks(log: BinaryIO) -> Iterator[Block]:
    number, rest = 1, b""
    for piece in _with_lf_line_ends(_text(iter(partial(log.read, _BLOCK), b""))):
        if len(rest := rest + piece) < _BLOCK:
            continue
        data, found, rest = rest.rpartition(b"\n")
        if found:
            yield (block := Block(number, data.count(b"\n") + 1, data))
            number += block.lines
        if len(rest) > _BLOCK // 2:  # `shortened` will drop the join
            rest = rest[: 2 * _HEAD] + rest[-2 * _TAIL :]
    if rest:
        data = rest.removesuffix(b"\n")
        yield Block(number, data.count(b"\n") + 1, data)


def shortened(line: bytes) -> bytes:
    """Both ends of a long line. The words at the cut go too: half of a secret would not be recognised."""
    if len(line) <= _HEAD + _TAIL:
        return line
    head, tail = line[:_HEAD], line[-_TAIL:]
    head = head.rpartition(b" ")[0] if b" " in head[_HEAD // 2 :] else head
    if b"\r" in tail.rstrip():
        return head + tail[tail.index(b"\r") :]
    return head + " … ".encode() + b"".join(tail.split(b" ", 2)[2:])


def _text(pieces: Iterator[bytes]) -> Iterator[bytes]:
    start, pieces = _peek(pieces)
    if start.startswith(_ZIP):
        raise CannotCheck("This is a ZIP archive, not a log.", "Unpack it, and give the log of the job that failed.")
    if start.startswith(_GZIP):
        start, pieces = _peek(_inflated(pieces))
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as Windows PowerShell redirects
        return map(str.encode, codecs.iterdecode(pieces, "utf-16", "replace"))
    return pieces


def _with_lf_line_ends(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Convert a log whose lines end with CR, and pass any other log through unchanged."""
    start, pieces = _peek(pieces, _BLOCK)
    if not _lines_end_with_cr(start[:_BLOCK]):
        yield from pieces
        return
    after_cr = False
    for piece in filter(None, pieces):
        rest = piece.removeprefix(b"\n") if after_cr else piece  # a CRLF may be split between two pieces
        after_cr = piece.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _lines_end_with_cr(start: bytes) -> bool:
    """Tell whether CR ends the lines at the start of a log, or only redraws progress bars there.

    The states of a progress bar differ only in digits and punctuation, so they count as one line. CR is the line end
    if it ends more different lines than LF ends lines. A final LF does not count, because editors and shells add one.
    """
    lf_lines = start.rstrip(b"\n").split(b"\n")
    cr_lines: set[bytes] = set()
    for line in lf_lines:
        if b"\r" in line:
            letters = line.rstrip(b"\r").translate(None, _NEITHER_LETTER_NOR_CR)
            cr_lines.update(letters.split(b"\r")[:-1])
    return len(cr_lines) >= len(lf_lines)


def _peek(pieces: Iterator[bytes], size: int = len(_ZIP)) -> tuple[bytes, Iterator[bytes]]:
    """Return at least the first `size` bytes, where there are that many, and the whole stream again."""
    buffer = bytearray()
    while len(buffer) < size and (piece := next(pieces, None)) is not None:
        buffer += piece
    start = bytes(buffer)
    return start, chain([start], pieces)


def _inflated(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Unlike `gzip`, this gives what there is of a file that a dying job left unfinished."""
    inflater = zlib.decompressobj(_GZIP_FORMAT)
    try:
        for piece in pieces:
            while piece:
                if inflater.eof:
                    inflater = zlib.decompressobj(_GZIP_FORMAT)
                yield inflater.decompress(piece, _BLOCK)
                piece = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        yield inflater.flush()
    except zlib.error as error:
        raise CannotCheck(f"The log is gzip data, but damaged: {error}.", "Download it again.") from None
