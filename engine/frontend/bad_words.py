"""Keeps the words of `SamplingParams.bad_words` out of an output, by forbidding the token that would complete one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from engine.frontend.tokenizer import Tokenizer

TokenizedWords = tuple[tuple[int, ...], ...]

_CACHED_LISTS = 8


@lru_cache(_CACHED_LISTS)  # the prompts of one call or one HTTP request usually share their list
def tokenize_bad_words(tokenizer: Tokenizer, words: tuple[str, ...]) -> TokenizedWords:
    """Returns each word's tokens, both as they are at the start of a text and as they are after a space."""
    spellings = []
    for word in words:
        bare_word = word.lstrip()
        spellings += [bare_word, f" {bare_word}"] if bare_word else [word]
    tokenized = {tuple(tokenizer.encode(spelling, add_special_tokens=False)) for spelling in spellings}
    return tuple(sorted(tokenized - {()}))


class BadWords:
    def __init__(self, words: Iterable[tuple[int, ...]]) -> None:
        self._last_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by the tokens that come before
        for word in words:
            self._last_tokens[word[:-1]].append(word[-1])
        self._prefix_lengths = {len(prefix) for prefix in self._last_tokens}

    def forbidden_after(self, tokens: Sequence[int], num_output_tokens: int) -> list[int]:
        """Returns the tokens that would complete a word. A word that begins in the prompt does not count."""
        forbidden: list[int] = []
        for length in self._prefix_lengths:
            if length <= num_output_tokens:
                forbidden += self._last_tokens.get(tuple(tokens[len(tokens) - length :]), ())
        return forbidden


@lru_cache(_CACHED_LISTS)
def index_bad_words(words: TokenizedWords) -> BadWords:
    """Returns an index that all completions with these words share."""
    return BadWords(words)
