"""Reads a stream of bytes as chunks of whole lines.

The stream is read once and in order, so it may be a pipe. It may be compressed with gzip, encoded as UTF-16, or use
CR as its line end. The chunks are always uncompressed, and their lines end with LF.
"""

import codecs
import zlib
from collections.abc import Iterator
from itertools import chain
from string import ascii_letters
from typing import BinaryIO, NamedTuple

from checks.core.errors import CannotCheck

_CHUNK_BYTES = 256 * 1024
# Of a long line, only this many bytes at its start and its end are kept.
_LINE_HEAD_BYTES = 1200
_LINE_TAIL_BYTES = 600

_GZIP_SIGNATURE = b"\x1f\x8b\x08"
_ZIP_SIGNATURE = b"PK\x03\x04"
_SIGNATURE_BYTES = 4  # enough for either signature, and for a byte-order mark
_GZIP_WBITS = 16 + zlib.MAX_WBITS  # this tells zlib to expect a gzip header
_ASCII_EXCEPT_LETTERS_AND_CR = bytes(set(range(128)) - set(f"{ascii_letters}\r".encode()))


class Chunk(NamedTuple):
    """Consecutive whole lines of a log."""

    first_line_number: int
    line_count: int
    data: bytes
    """The lines, with LF between them but none after the last."""

    @classmethod
    def of(cls, first_line_number: int, data: bytes) -> "Chunk":
        return cls(first_line_number, data.count(b"\n") + 1, data)


def read_chunks(log: BinaryIO) -> Iterator[Chunk]:
    line_number = 1
    pending = b""
    for piece in _with_lf_line_ends(_as_utf8(_read_pieces(log))):
        pending += piece
        if len(pending) < _CHUNK_BYTES:
            continue
        whole_lines, line_end, pending = pending.rpartition(b"\n")
        if line_end:
            chunk = Chunk.of(line_number, whole_lines)
            yield chunk
            line_number += chunk.line_count
        if len(pending) > _CHUNK_BYTES // 2:
            # A very long line must not fill the memory, so its middle is dropped. This keeps twice as much as
            # `shorten_line` does, which will therefore remove the place where the two ends were joined.
            pending = pending[: 2 * _LINE_HEAD_BYTES] + pending[-2 * _LINE_TAIL_BYTES :]
    if pending:
        yield Chunk.of(line_number, pending.removesuffix(b"\n"))


def shorten_line(line: bytes) -> bytes:
    """Return the start and the end of a long line, and any other line unchanged.

    The words next to the cut are dropped too, because half of a secret would not be recognised and masked.
    """
    if len(line) <= _LINE_HEAD_BYTES + _LINE_TAIL_BYTES:
        return line
    head = line[:_LINE_HEAD_BYTES]
    tail = line[-_LINE_TAIL_BYTES:]
    last_space = head.rfind(b" ", _LINE_HEAD_BYTES // 2)
    if last_space >= 0:
        head = head[:last_space]
    if b"\r" in tail.rstrip():  # a progress bar redraws the line, so the tail can start where a redraw starts
        return head + tail[tail.index(b"\r") :]
    tail_words = tail.split(b" ")[2:]  # the first may be a piece of a name such as `--password`, the second its value
    return head + " … ".encode() + b" ".join(tail_words)


def _read_pieces(log: BinaryIO) -> Iterator[bytes]:
    while piece := log.read(_CHUNK_BYTES):
        yield piece


def _as_utf8(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Decompress a gzip stream and convert UTF-16. Any other stream is passed through unchanged."""
    start, pieces = _peek(pieces, _SIGNATURE_BYTES)
    if start.startswith(_ZIP_SIGNATURE):
        raise CannotCheck("This is a ZIP archive, not a log.", "Unpack it, and pass the log of the job that failed.")
    if start.startswith(_GZIP_SIGNATURE):
        start, pieces = _peek(_decompress_gzip(pieces), _SIGNATURE_BYTES)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # Windows PowerShell's `>` writes UTF-16
        return (text.encode() for text in codecs.iterdecode(pieces, "utf-16", "replace"))
    return pieces


def _with_lf_line_ends(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Convert a log whose lines end with CR, and pass any other log through unchanged."""
    start, pieces = _peek(pieces, _CHUNK_BYTES)
    if not _lines_end_with_cr(start[:_CHUNK_BYTES]):
        yield from pieces
        return
    after_cr = False
    for piece in pieces:
        if not piece:
            continue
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
            letters = line.rstrip(b"\r").translate(None, _ASCII_EXCEPT_LETTERS_AND_CR)
            cr_lines.update(letters.split(b"\r")[:-1])
    return len(cr_lines) >= len(lf_lines)


def _peek(pieces: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """Return at least the first `size` bytes, if there are that many, and an iterator over the whole stream."""
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        if len(buffer) >= size:
            break
    start = bytes(buffer)
    return start, chain([start], pieces)


def _decompress_gzip(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Decompress a gzip stream. Unlike the `gzip` module, this accepts a file that a dying job left unfinished."""
    decompressor = zlib.decompressobj(_GZIP_WBITS)
    try:
        for piece in pieces:
            while piece:
                if decompressor.eof:  # several gzip files may be concatenated
                    decompressor = zlib.decompressobj(_GZIP_WBITS)
                yield decompressor.decompress(piece, _CHUNK_BYTES)
                piece = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
        yield decompressor.flush()
    except zlib.error as error:
        raise CannotCheck(f"The log is a damaged gzip file: {error}.", "Download it again.") from None
