"""A stream of bytes as blocks of whole lines. It is read once, and never sought."""

import codecs
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO, NamedTuple

from checks.model.errors import CannotCheck

_BLOCK = 1 << 18
_HEAD, _TAIL = 1200, 600  # the bytes that are kept of a long line
_GZIP, _ZIP = b"\x1f\x8b\x08", b"PK\x03\x04"
_GZIP_FORMAT = 16 + zlib.MAX_WBITS


class Block(NamedTuple):
    first: int  # the number of its first line
    lines: int
    data: bytes  # the lines, with LF between them and none at the end


def blocks(log: BinaryIO) -> Iterator[Block]:
    number, rest = 1, b""
    for piece in _text(iter(partial(log.read, _BLOCK), b"")):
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


def _peek(pieces: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    start = b""
    while len(start) < len(_ZIP) and (piece := next(pieces, None)) is not None:
        start += piece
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
