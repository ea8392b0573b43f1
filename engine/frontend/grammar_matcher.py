"""Follows a grammar token by token, with llguidance, and says which tokens may come next."""

import re
import threading
import time
from collections.abc import Collection
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from engine.config import EngineError
from engine.frontend.grammar import MAX_PROPERTIES
from engine.frontend.tokenizer import Tokenizer

_CACHED_GRAMMARS = 4  # most compile in milliseconds, and one may take hundreds of megabytes
_LOOK_AHEAD_BYTES = 512  # of forced text, which is tokenised anew at each step for its first token alone
# The lines after the cause quote the Lark that we wrote around the schema, which the user has never seen.
_SCHEMA_FAULT = re.compile(r"failed to compile JSON schema: (.*?)(?:\n +\d+ \| |\Z)", re.DOTALL)
_REGEX_FAULT = re.compile(r"regex parse error:\n +(?P<pattern>.*?)\n +\^+\nerror: (?P<cause>[^\n]*)", re.DOTALL)
_DEAD_ENDS = ("NoExtension", "NoExtensionBias")  # llguidance's names
_PARSER_ITEMS_PER_PROPERTY = 8  # an optional property takes about four, at the point where any of them may come next


class GrammarClock:
    """Counts the processor time that all the completions of one request spend on its grammar."""

    def __init__(self) -> None:
        self.last_mask_seconds = 0.0
        self._seconds = 0.0

    def add(self, seconds: float) -> None:
        self._seconds += seconds

    def take_seconds(self) -> float:
        """Returns the time that was added since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds


class GrammarMatcher:
    """One output's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: "_Vocabulary") -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._mask = self._next_tokens()
        self.clock = GrammarClock()  # its copies share it

    def copy(self) -> "GrammarMatcher":
        started, twin = time.thread_time(), object.__new__(GrammarMatcher)
        vars(twin).update(vars(self), _matcher=self._matcher.deep_copy())
        self.clock.add(time.thread_time() - started)
        return twin

    @property
    def error(self) -> str:
        """Why the grammar can go no further, if it has run into a dead end or one of llguidance's limits."""
        error = self._matcher.get_error()
        cause = found[1] if (found := _SCHEMA_FAULT.search(error)) else error.replace("<non-verbose/>", "")
        if found := _REGEX_FAULT.search(cause):
            return f"invalid regex {found['pattern']!r:.200}: {found['cause']}"
        if cause.strip() in _DEAD_ENDS:
            return (
                "no token of the model's vocabulary can come next. A pattern may match nothing, "
                "or a rule or $ref may refer to itself with no way out"
            )
        return cause.strip()[:500]

    @property
    def is_over(self) -> bool:
        return self._matcher.is_stopped() or self._mask == bytes(len(self._mask))

    def allowed(self, end_tokens: Collection[int]) -> bytes:
        """As `SampleRequest` takes it. The end tokens are among them if the output could end here."""
        if not self._matcher.is_accepting():
            return self._mask
        mask = bytearray(self._mask)
        for token in end_tokens:
            mask[token // 8] |= 1 << token % 8
        return bytes(mask)

    def advance(self, token: int) -> None:
        started = time.thread_time()
        self._matcher.consume_token(token)
        self._mask = self._next_tokens()
        self.clock.last_mask_seconds = time.thread_time() - started
        self.clock.add(self.clock.last_mask_seconds)

    def _next_tokens(self) -> bytes:
        """Where text is forced, a token that stops short of its usual first token is ruled out.

        A model that may write `":` in place of `":"` does so, expecting a space. Denied that, it goes on with `""`.
        """
        mask, vocabulary = bytearray(self._matcher.compute_bitmask()), self._vocabulary
        unwanted = [vocabulary.eos_token_id]
        for usual in vocabulary(self._matcher.compute_ff_bytes())[:1]:
            if mask[usual // 8] >> usual % 8 & 1:
                unwanted += vocabulary.beginnings_of(usual)
        for token in unwanted:
            mask[token // 8] &= ~(1 << token % 8)
        return bytes(mask)


class GrammarCompiler:
    """Compiles grammars for one vocabulary, from any thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: Collection[int]) -> None:
        self._vocabulary = _Vocabulary(tokenizer, vocab_size, eos_tokens)
        self._tokenizer = LLTokenizer(TokenizerWrapper(self._vocabulary))
        self._copying = threading.Lock()  # a matcher refuses to be used by two threads at once
        self._cached = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def start(self, lark: str) -> GrammarMatcher:
        matcher = self._cached(lark)
        with self._copying:
            started = matcher.copy()
        started.clock = GrammarClock()
        return started

    def _compile(self, lark: str) -> GrammarMatcher:
        limits = LLParserLimits(max_items_in_row=_PARSER_ITEMS_PER_PROPERTY * MAX_PROPERTIES, verbose_errors=False)
        matcher = GrammarMatcher(LLMatcher(self._tokenizer, lark, log_level=0, limits=limits), self._vocabulary)
        if matcher.is_over:
            raise EngineError(f"the schema or grammar cannot be used: {matcher.error or 'it allows no text'}")
        return matcher


class _Vocabulary:
    """Each token as the bytes that the detokeniser gives for it, so that the grammar judges the text that is shown.

    llguidance's end token is one past the model's last: which tokens end an output is for each request to say.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_tokens: Collection[int]) -> None:
        spelled = (b"" if token in eos_tokens else tokenizer.token_bytes(token) for token in range(size))
        self.tokens = [*(b"" if b"\xff" in data else data for data in spelled), b"\xff<end>"]  # 0xff marks a special
        self.eos_token_id = size
        self._tokenizer = tokenizer
        self._token_of = {data: token for token, data in enumerate(self.tokens) if data}
        self._longest = max(map(len, self.tokens))

    def __call__(self, data: bytes) -> list[int]:
        """Tokenises text that the grammar forces. It continues an output, so it must not gain a leading space."""
        data = data[:_LOOK_AHEAD_BYTES]
        if not (text := data.decode(errors="ignore")):
            return []
        lead = self._tokenizer.encode("\x02", add_special_tokens=False)
        tokens = self._tokenizer.encode(f"\x02{text}", add_special_tokens=False)[len(lead) :]
        spelled = [self.tokens[token] if token < self.eos_token_id else b"" for token in tokens]
        return tokens if all(spelled) and data.startswith(b"".join(spelled)) else self._longest_first(data)

    def beginnings_of(self, token: int) -> list[int]:
        data = self.tokens[token]
        return [self._token_of[data[:size]] for size in range(1, len(data)) if data[:size] in self._token_of]

    def _longest_first(self, data: bytes) -> list[int]:
        """For text that the tokeniser would normalise, or read as a special token."""
        tokens, start = [], 0
        while start < len(data):
            pieces = (data[start : start + size] for size in range(self._longest, 0, -1))
            if not (piece := next(filter(self._token_of.__contains__, pieces), None)):
                break
            tokens.append(self._token_of[piece])
            start += len(piece)
        return tokens
