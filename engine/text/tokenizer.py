"""The checkpoint's tokeniser."""

from collections.abc import Sequence

import tokenizers

from engine.spec import EngineError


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
        self._tokenizer = loaded
        self._special = frozenset(token for token, entry in added.items() if entry.special)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise EngineError(f"the prompt is not valid Unicode at character {error.start}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def has_text(self, token: int) -> bool:
        """False for special tokens, and for the rows that pad a model's vocabulary."""
        return token not in self._special and self._tokenizer.id_to_token(token) is not None

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(piece)
        return token
