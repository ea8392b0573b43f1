"""Follows a grammar token by token, with llguidance, and says which tokens may come next.

A token mask is a bitmask in bytes: token `t` is allowed if bit `t % 8` of byte `t // 8` is set.
"""

import re
import threading
import time
from collections.abc import Collection
from functools import lru_cache
from typing import TYPE_CHECKING

from engine.config import EngineError
from engine.frontend.grammar import Grammar
from engine.frontend.grammar_terms import MAX_PROPERTIES
from engine.frontend.tokenizer import Tokenizer

if TYPE_CHECKING:  # llguidance is slow to import, so that is left until a request has a grammar
    from llguidance import LLMatcher

# Few compiled grammars are cached, because most compile in milliseconds and one may take hundreds of megabytes.
_CACHED_GRAMMARS = 4
# Text that a grammar forces is tokenised again at each step, only to find its first token. This much of it is enough.
_MAX_FORCED_BYTES = 512
# An optional property takes about four of the parser's items, at the point where any property may come next.
_PARSER_ITEMS_PER_PROPERTY = 8

# The lines after the cause quote the Lark that wraps the schema, which the user has never seen.
_SCHEMA_ERROR = re.compile(r"failed to compile JSON schema: (.*?)(?:\n +\d+ \| |\Z)", re.DOTALL)
_REGEX_ERROR = re.compile(r"regex parse error:\n +(?P<pattern>.*?)\n +\^+\nerror: (?P<cause>[^\n]*)", re.DOTALL)
_JSON_STRING_OR_WHITESPACE = re.compile(r'("(?:[^"\\]|\\.)*(?:"|\\?\Z))|\s+', re.DOTALL)
_DEAD_END_ERRORS = ("NoExtension", "NoExtensionBias")
# llguidance takes a token that has this byte for a special token.
_SPECIAL_TOKEN_BYTE = b"\xff"


def mask_allows(mask: bytes | bytearray, token: int) -> bool:
    """A token past the end of the mask is not allowed."""
    return token // 8 < len(mask) and bool(mask[token // 8] & (1 << (token % 8)))


def mask_of_one_token(token: int) -> bytes:
    """The mask is a whole number of 32-bit words, as llguidance's are."""
    return (1 << token).to_bytes(4 * (token // 32 + 1), "little")


class GrammarClock:
    """Counts the processor time that all the completions of one request spend on its grammar."""

    def __init__(self) -> None:
        self.last_mask_seconds = 0.0
        self._seconds = 0.0

    def add(self, seconds: float) -> None:
        self._seconds += seconds

    def take_seconds(self) -> float:
        """Returns the time that was added since the last call."""
        seconds = self._seconds
        self._seconds = 0.0
        return seconds


class GrammarMatcher:
    """The state of one output within its grammar."""

    def __init__(self, matcher: "LLMatcher", vocabulary: "_Vocabulary") -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._mask = self._compute_mask()
        self.clock = GrammarClock()
        self.fallback: GrammarMatcher | None = None  # at the start of `Grammar.fallback_lark`; copy it before use

    def copy(self) -> "GrammarMatcher":
        """Returns a matcher in the same state, which advances separately but shares this one's clock."""
        started = time.thread_time()
        duplicate = object.__new__(GrammarMatcher)  # `__init__` would compute the mask again
        vars(duplicate).update(vars(self))
        duplicate._matcher = self._matcher.deep_copy()
        self.clock.add(time.thread_time() - started)
        return duplicate

    @property
    def error(self) -> str:
        """Says why the grammar cannot go on, after a dead end or one of llguidance's limits. Otherwise it is empty."""
        return _explain_error(self._matcher.get_error())

    @property
    def is_over(self) -> bool:
        """Says whether no token can follow, because the output is complete or because of an `error`."""
        return self._matcher.is_stopped() or self._mask == bytes(len(self._mask))

    def allowed(self, end_tokens: Collection[int]) -> bytes:
        """Returns the mask for the next token. It allows the end tokens if the output could end here."""
        if not self._matcher.is_accepting():
            return self._mask
        mask = bytearray(self._mask)
        for token in end_tokens:
            mask[token // 8] |= 1 << (token % 8)
        return bytes(mask)

    def advance(self, token: int) -> None:
        started = time.thread_time()
        self._matcher.consume_token(token)
        self._mask = self._compute_mask()
        self.clock.last_mask_seconds = time.thread_time() - started
        self.clock.add(self.clock.last_mask_seconds)

    def after_text(self, text: str) -> "GrammarMatcher | None":
        """Returns a copy that has read `text`, or None if the grammar does not allow that text here."""
        tokens = self._vocabulary.tokenize_greedily(text.encode())
        duplicate = self.copy()
        if duplicate._matcher.try_consume_tokens(tokens) < len(tokens):
            return None
        duplicate._mask = duplicate._compute_mask()
        return duplicate

    def _compute_mask(self) -> bytes:
        """Returns llguidance's mask, less the tokens that would split forced text in an unusual way.

        Where the grammar forces some text, a token that is only a prefix of that text's usual first token is ruled out.
        A model that may write `":` in place of `":"` does so, expecting a space. Denied that, it goes on with `""`.
        """
        mask = bytearray(self._matcher.compute_bitmask())
        ruled_out = [self._vocabulary.eos_token_id]
        forced_tokens = self._vocabulary(self._matcher.compute_ff_bytes())
        if forced_tokens and mask_allows(mask, forced_tokens[0]):
            ruled_out += self._vocabulary.prefixes_of(forced_tokens[0])
        for token in ruled_out:
            mask[token // 8] &= ~(1 << (token % 8))
        return bytes(mask)


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: Collection[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self._vocabulary = _Vocabulary(tokenizer, vocab_size, eos_tokens)
        self._tokenizer = LLTokenizer(TokenizerWrapper(self._vocabulary))
        self._copy_lock = threading.Lock()  # an LLMatcher refuses to be used by two threads at once
        self._compile_cached = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def start_grammar(self, grammar: Grammar) -> GrammarMatcher:
        """Returns a new matcher for the first output token of a request with this grammar."""
        matcher = self.start(grammar.lark)
        if grammar.written_text.strip():
            matcher = _continue_after(matcher, grammar.written_text)
        if grammar.fallback_lark is not None:
            matcher.fallback = self.start(grammar.fallback_lark)
            matcher.fallback.clock = matcher.clock
        return matcher

    def start(self, lark: str) -> GrammarMatcher:
        """Returns a new matcher, with a clock of its own, at the start of the grammar."""
        cached = self._compile_cached(lark)
        with self._copy_lock:
            matcher = cached.copy()
        matcher.clock = GrammarClock()
        return matcher

    def _compile(self, lark: str) -> GrammarMatcher:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_items_in_row=_PARSER_ITEMS_PER_PROPERTY * MAX_PROPERTIES, verbose_errors=False)
        matcher = GrammarMatcher(LLMatcher(self._tokenizer, lark, log_level=0, limits=limits), self._vocabulary)
        if matcher.is_over:
            raise EngineError(f"the schema or grammar cannot be used: {matcher.error or 'it allows no text'}")
        return matcher


class _Vocabulary:
    """The tokeniser, in the shape that llguidance's TokenizerWrapper takes.

    Each token is given as the bytes that the detokeniser yields for it, so the grammar judges the text that is shown.
    llguidance's end token is an extra one, past the model's last, because each request has its own end tokens.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_tokens: Collection[int]) -> None:
        self.tokens: list[bytes] = []
        for token in range(size):
            data = tokenizer.token_bytes(token)
            if token in eos_tokens or _SPECIAL_TOKEN_BYTE in data:
                data = b""
            self.tokens.append(data)
        self.tokens.append(_SPECIAL_TOKEN_BYTE + b"<end>")
        self.eos_token_id = size
        self._tokenizer = tokenizer
        self._token_of_bytes = {data: token for token, data in enumerate(self.tokens) if data}
        self._max_token_bytes = max(map(len, self.tokens))

    def __call__(self, data: bytes) -> list[int]:
        """Tokenises text that the grammar forces."""
        data = data[:_MAX_FORCED_BYTES]
        text = data.decode(errors="ignore")
        if not text:
            return []
        # The text continues an output, so it must not gain the space that SentencePiece puts at the start of a text.
        # A control character goes before it, and that character's tokens are dropped.
        num_leading_tokens = len(self._tokenizer.encode("\x02", add_special_tokens=False))
        tokens = self._tokenizer.encode(f"\x02{text}", add_special_tokens=False)[num_leading_tokens:]
        if self._spell_prefix_of(tokens, data):
            return tokens
        return self.tokenize_greedily(data)

    def prefixes_of(self, token: int) -> list[int]:
        """Returns the tokens whose bytes are a proper prefix of this token's."""
        data = self.tokens[token]
        prefixes = [data[:size] for size in range(1, len(data))]
        return [self._token_of_bytes[prefix] for prefix in prefixes if prefix in self._token_of_bytes]

    def _spell_prefix_of(self, tokens: list[int], data: bytes) -> bool:
        """Returns False if the tokeniser has normalised the text, or has read part of it as a special token."""
        pieces = []
        for token in tokens:
            if token >= self.eos_token_id or not self.tokens[token]:
                return False
            pieces.append(self.tokens[token])
        return data.startswith(b"".join(pieces))

    def tokenize_greedily(self, data: bytes) -> list[int]:
        """Takes the longest token that fits at each position, for as long as one does."""
        tokens = []
        while data:
            size = min(self._max_token_bytes, len(data))
            while size and data[:size] not in self._token_of_bytes:
                size -= 1
            if not size:
                break
            tokens.append(self._token_of_bytes[data[:size]])
            data = data[size:]
        return tokens


def _continue_after(matcher: GrammarMatcher, text: str) -> GrammarMatcher:
    """Returns the matcher after the text that a reply continues. Text like "Here it is:" only leads up to a match."""
    continued = matcher.after_text(text)
    first_character = text.lstrip()[0]
    if continued is None and first_character in "{[" and matcher.after_text(first_character):
        # The grammar allows no white space between JSON's tokens, but the text that a person has written may have some.
        continued = matcher.after_text(_JSON_STRING_OR_WHITESPACE.sub(lambda match: match[1] or "", text))
        if continued is None:
            raise EngineError("the message that is to be continued is not the start of JSON that fits the schema")
    if continued is None:
        return matcher
    if continued.is_over:
        raise EngineError("the message that is to be continued is already all that the schema or grammar allows")
    return continued


def _explain_error(error: str) -> str:
    """Rewrites an error from llguidance in terms of what the user gave."""
    schema_error = _SCHEMA_ERROR.search(error)
    cause = schema_error[1] if schema_error else error.replace("<non-verbose/>", "")
    regex_error = _REGEX_ERROR.search(cause)
    if regex_error:
        return f"invalid regex {regex_error['pattern']!r:.200}: {regex_error['cause']}"
    if cause.strip() in _DEAD_END_ERRORS:
        return (
            "no token of the model's vocabulary can come next. A pattern may match nothing, "
            "or a rule or $ref may refer to itself with no way out"
        )
    return cause.strip()[:500]
