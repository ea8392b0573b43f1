"""The checkpoint's tokeniser, loaded with Hugging Face's `tokenizers`."""

import re
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import tokenizers

from engine.config import EngineError
from engine.frontend.markers import MARKERS

_IS_VERSION_0 = tokenizers.__version__.startswith("0.")  # an environment with transformers in it has such a version
_CACHED_TOKENS = 8192
# SentencePiece spells a byte for which it has no other token like <0xE2>.
_BYTE_FALLBACK_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each character of a byte-level BPE vocabulary stands for.

    A printable byte is spelled as itself. The others, and the space, take the code points from 256 on, in order.
    """
    byte_of_character = {}
    next_free_code = 256
    for byte in range(256):
        if chr(byte).isprintable() and chr(byte) != " ":
            byte_of_character[chr(byte)] = byte
        else:
            byte_of_character[chr(next_free_code)] = byte
            next_free_code += 1
    return byte_of_character


_BYTE_OF_CHARACTER = _byte_level_alphabet()


class AddedToken(NamedTuple):
    """A token that the tokeniser matches by its spelling, before it cuts the rest of a text into pieces."""

    id: int
    content: str
    special: bool


class PairTemplate(NamedTuple):
    """The special tokens that a tokeniser puts around two texts, such as a reranker's query and document."""

    before: list[int]
    between: list[int]
    after: list[int]
    has_token_types: bool  # whether the second text and `after` have token type 1


class Tokenizer:
    def __init__(self, definition: str) -> None:
        """`definition` is the text of tokenizer.json. Its padding and truncation are for training, and are dropped."""
        try:
            loaded = tokenizers.Tokenizer.from_str(definition)
            if _IS_VERSION_0:
                loaded.no_padding()
                loaded.no_truncation()
                added_tokens = loaded.get_added_tokens_decoder()
            else:
                loaded.padding = None
                loaded.truncation = None
                loaded = loaded.compile()
                added_tokens = loaded.added_tokens
        except Exception as error:  # the library raises nothing narrower
            raise EngineError(f"tokenizer.json is not a tokeniser that can be loaded: {error}") from None
        self.definition = definition
        self.added_tokens = [AddedToken(token, entry.content, entry.special) for token, entry in added_tokens.items()]
        self._tokenizer = loaded
        self._special_tokens = frozenset(token.id for token in self.added_tokens if token.special)
        self._decode_token = lru_cache(_CACHED_TOKENS)(partial(_decode_token, loaded))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise EngineError(f"the prompt is not valid Unicode at character {error.start}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    @cached_property
    def pair_template(self) -> PairTemplate:
        """It is read from the encoding of two texts of one letter each."""
        word = self.encode("a", add_special_tokens=False)
        pair = self._tokenizer.encode("a", "a") if _IS_VERSION_0 else self._tokenizer.encode(("a", "a"))
        tokens = list(pair.ids)
        starts = [index for index in range(len(tokens)) if tokens[index : index + len(word)] == word]
        if len(starts) != 2:
            raise EngineError("tokenizer.json does not say how to join two texts, which a reranker needs")
        first, second = starts
        between, after = tokens[first + len(word) : second], tokens[second + len(word) :]
        return PairTemplate(tokens[:first], between, after, has_token_types=pair.type_ids[second] == 1)

    def token_bytes(self, token: int, *, at_start_of_text: bool = False, skip_special_tokens: bool = True) -> bytes:
        """Returns what a token adds to a text, in UTF-8 that may begin or end within a character.

        An id that only pads the model's vocabulary adds nothing. `at_start_of_text` matters because SentencePiece drops
        the leading space of a text's first token.
        """
        piece: str | None = self._tokenizer.id_to_token(token)
        if piece is None:
            return b""
        if token not in self._special_tokens:
            return self._decode_token(token, piece, at_start_of_text)
        if skip_special_tokens and piece not in MARKERS:
            return b""
        return piece.encode()

    def token_id(self, piece: str) -> int | None:
        """Returns the id of the token that is spelled `piece`, if there is one."""
        token: int | None = self._tokenizer.token_to_id(piece)
        return token


def _decode_token(tokenizer: tokenizers.Tokenizer, token: int, piece: str, at_start_of_text: bool) -> bytes:
    text_alone: str = tokenizer.decode([token])
    if "\N{REPLACEMENT CHARACTER}" in text_alone:  # the token holds part of a character, so read its piece's bytes
        byte_fallback = _BYTE_FALLBACK_PIECE.fullmatch(piece)
        if byte_fallback:
            return bytes.fromhex(byte_fallback[1])
        if all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
    if at_start_of_text:
        return text_alone.encode()
    # The second of two copies is decoded as it would be in the middle of a text, with any leading space.
    text_twice: str = tokenizer.decode([token, token])
    return text_twice[len(text_alone) :].encode()
