"""Builds the definition of a Hugging Face tokeniser, as tokenizer.json has it, from a GGUF file's vocabulary."""

import json
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from engine.config import EngineError, JsonConfig
from engine.config.errors import check_choice


class TokenType(IntEnum):
    """GGUF's numbers for the kinds of token."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece spells a space
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
# Many files name only one end token, although their chat template ends a turn with one of these.
_END_OF_TURN_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")
_SPECIAL_TOKEN_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# In Phi-3's SentencePiece vocabulary these tokens swallow the spaces and line breaks that follow them, and its chat
# template relies on that. GGUF cannot store this, so the vocabulary is recognised by having all of them.
_PHI3_STRIPPING_TOKENS = frozenset(
    ("</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>", *(f"<|placeholder{n}|>" for n in range(1, 7)))
)


class _PreTokenizer(NamedTuple):
    """How byte-level BPE cuts a text into words. A GGUF file stores only a name for this."""

    patterns: tuple[str, ...]  # each cuts the pieces that the previous one left
    prefers_whole_words: bool = False  # a word that is in the vocabulary is not built from merges
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _gpt4_words(digits: str) -> str:
    return rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(suffix: str, digits: str) -> str:
    start = r"[^\r\n\p{L}\p{N}]?"
    words = f"{start}{_UPPER}*{_LOWER}+{suffix}|{start}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer((_GPT2_WORDS,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _PreTokenizer((r"\p{N}", _GPT2_WORDS))),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), _PreTokenizer((_gpt4_words(r"\p{N}{1,3}"),), True, True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _PreTokenizer((_gpt4_words(r"\p{N}{1,3}"),))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer((_gpt4_words(r"\p{N}"),))),
    "gpt-4o": _PreTokenizer((_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}"),)),
    "tekken": _PreTokenizer((_cased_words("", r"\p{N}"),), prefers_whole_words=True, adds_bos=True),
}


class Vocabulary:
    """`settings` is the metadata whose keys start with "tokenizer.ggml.", without that prefix."""

    def __init__(self, settings: JsonConfig) -> None:
        self._settings = settings
        self._tokens: list[str] = _list_of(settings, "tokens", str)
        self._types: list[int] = _list_of(settings, "token_type", int) or [TokenType.NORMAL] * len(self._tokens)
        if len(self._types) != len(self._tokens):
            raise EngineError(f"{settings.source} has {len(self._tokens)} tokens, but {len(self._types)} token types")

    def special_tokens(self) -> dict[str, str]:
        """Returns `bos_token` and the like, as tokenizer_config.json has them."""
        ids = {name: self._token_id(key) for name, key in _SPECIAL_TOKEN_KEYS.items()}
        return {name: self._tokens[token] for name, token in ids.items() if token is not None}

    def end_token_ids(self) -> list[int]:
        named = [self._token_id(key) for key in ("eos", "eot", "eom")]
        by_spelling = [token for token, piece in self._pieces(*_SPECIAL_TYPES) if piece in _END_OF_TURN_TOKENS]
        return sorted({token for token in named if token is not None}.union(by_spelling))

    @cached_property
    def definition_text(self) -> str:
        """The text of tokenizer.json."""
        return json.dumps(self.definition())

    def definition(self) -> dict[str, Any]:
        model = self._settings.text("model")
        check_choice(self._settings.name("model"), model, ("gpt2", "llama"))
        # An unused token only pads the vocabulary.
        vocab = {piece: token for token, piece in self._pieces(*set(TokenType) - {TokenType.UNUSED})}
        stages = self._byte_level_stages(vocab) if model == "gpt2" else self._sentencepiece_stages(vocab)
        is_phi3 = model == "llama" and _PHI3_STRIPPING_TOKENS.issubset(vocab)
        added_tokens = []
        for token, piece in self._pieces(*_SPECIAL_TYPES, TokenType.USER_DEFINED):
            flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
            flags["rstrip"] = is_phi3 and piece in _PHI3_STRIPPING_TOKENS
            flags["special"] = self._types[token] in _SPECIAL_TYPES
            added_tokens.append({"id": token, "content": piece, **flags})
        return {"version": "1.0", "added_tokens": added_tokens, **stages}

    def _byte_level_stages(self, vocab: dict[str, int]) -> dict[str, Any]:
        name = self._settings.text("pre")
        check_choice(self._settings.name("pre"), name, _PRE_TOKENIZERS)
        pre_tokenizer = _PRE_TOKENIZERS[name]
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in pre_tokenizer.patterns
        ]
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        merges = _list_of(self._settings, "merges", str)  # tokenizer.json too may spell a merge as "left right"
        if not merges and any(len(piece) > 1 for _, piece in self._pieces(TokenType.NORMAL)):
            raise EngineError(
                f"{self._settings.name('merges')} is missing or empty, so text cannot be split into the file's tokens; "
                "convert the model again from a folder that has its whole tokeniser"
            )
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "model": {
                "type": "BPE",
                "vocab": vocab,
                "merges": merges,
                "ignore_merges": pre_tokenizer.prefers_whole_words,
            },
            "post_processor": self._post_processor(adds_bos_by_default=pre_tokenizer.adds_bos),
            "decoder": byte_level,
        }

    def _sentencepiece_stages(self, vocab: dict[str, int]) -> dict[str, Any]:
        normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decoders: list[dict[str, Any]] = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if self._settings.flag("add_space_prefix", True):
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "model": {"type": "BPE", "vocab": vocab, "merges": self._merges_by_score(), "byte_fallback": True},
            "post_processor": self._post_processor(adds_bos_by_default=True),
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _merges_by_score(self) -> list[list[str]]:
        """SentencePiece joins any two neighbours that make a token, beginning with the token of the highest score."""
        scores: list[float] = _list_of(self._settings, "scores", float)
        if len(scores) != len(self._tokens):
            raise EngineError(f"{self._settings.source} has {len(self._tokens)} tokens, but {len(scores)} scores")
        normal_pieces = self._pieces(TokenType.NORMAL)
        known = {piece for _, piece in normal_pieces}
        merges = []
        for _, piece in sorted(normal_pieces, key=lambda entry: -scores[entry[0]]):
            for length in range(1, len(piece)):
                if piece[:length] in known and piece[length:] in known:
                    merges.append([piece[:length], piece[length:]])
        return merges

    def _post_processor(self, *, adds_bos_by_default: bool) -> dict[str, Any] | None:
        bos = self._token_id("bos")
        if bos is None or not self._settings.flag("add_bos_token", adds_bos_by_default):
            return None
        piece = self._tokens[bos]
        single = [{"SpecialToken": {"id": piece, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        return {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {piece: {"id": piece, "ids": [bos], "tokens": [piece]}},
        }

    def _token_id(self, name: str) -> int | None:
        """Some files store an id outside the vocabulary for a token that they do not have."""
        token = self._settings.values.get(f"{name}_token_id")
        return token if isinstance(token, int) and 0 <= token < len(self._tokens) else None

    def _pieces(self, *types: int) -> list[tuple[int, str]]:
        wanted = set(map(int, types))  # comparing with each member of an enum would be slow
        return [(token, piece) for token, piece in enumerate(self._tokens) if self._types[token] in wanted]


def _list_of(settings: JsonConfig, key: str, element_type: type) -> list[Any]:
    """The elements of a GGUF array all have one type, so only the first is checked."""
    values = settings.items(key)
    if values and not isinstance(values[0], element_type):
        raise EngineError(f"{settings.name(key)} holds {values[0]!r:.80}; expected a {element_type.__name__}")
    return values
