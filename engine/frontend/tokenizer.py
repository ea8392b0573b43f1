"""The checkpoint's tokeniser."""

import re
from functools import lru_cache, partial
from typing import NamedTuple

import tokenizers

from engine.config import EngineError
from engine.frontend.markers import MARKERS

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # how a part of a character decodes

# A byte-level vocabulary spells each byte with a printable character: its own, or the next free one from 256 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


class AddedToken(NamedTuple):
    """A token that the tokeniser matches by its spelling, before it cuts the rest of a text into pieces."""

    id: int
    content: str
    special: bool


class Tokenizer:
    def __init__(self, definition: str) -> None:
        """`definition` is the text of tokenizer.json. Any padding or truncation that it asks for is for training."""
        try:
            loaded = tokenizers.Tokenizer.from_str(definition)
            if tokenizers.__version__.startswith("0."):  # what an environment with transformers in it has
                loaded.no_padding()
                loaded.no_truncation()
                added = loaded.get_added_tokens_decoder()
            else:
                loaded.padding = loaded.truncation = None
                loaded = loaded.compile()
                added = loaded.added_tokens
        except Exception as error:  # the library raises nothing narrower
            raise EngineError(f"tokenizer.json is not a tokeniser that can be loaded: {error}") from None
        self.definition = definition
        self._spell = lru_cache(8192)(partial(_spell, loaded))
        self._tokenizer = loaded
        self.added_tokens = [AddedToken(token, entry.content, entry.special) for token, entry in added.items()]
        self._special = frozenset(token.id for token in self.added_tokens if token.special)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise EngineError(f"the prompt is not valid Unicode at character {error.start}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def token_bytes(self, token: int, *, opening: bool = False, special: bool = False) -> bytes:
        """What a token adds to a text, in UTF-8 that may begin or end within a character.

        Empty for the rows that pad a model's vocabulary, and for `special` tokens unless they are asked for.
        SentencePiece drops the space of a text's `opening` token.
        """
        piece: str | None = self._tokenizer.id_to_token(token)
        if piece is None:
            return b""
        if token in self._special:
            return piece.encode() if special or piece in MARKERS else b""
        return self._spell(token, piece, opening)

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(piece)
        return token


def _spell(tokenizer: tokenizers.Tokenizer, token: int, piece: str, opening: bool) -> bytes:
    alone: str = tokenizer.decode([token])
    if _REPLACEMENT in alone:
        if byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", piece):
            return bytes.fromhex(byte[1])
        if _BYTE_OF.keys() >= set(piece):
            return bytes(map(_BYTE_OF.__getitem__, piece))
    return (alone if opening else tokenizer.decode([token, token])[len(alone) :]).encode()
