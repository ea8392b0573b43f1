"""Varies one number or string, towards the boundaries and special characters at which code tends to go wrong."""

import math
import random
import re
from collections.abc import Callable

from checks.steps.compare.inputs.constants import Constants
from checks.steps.compare.inputs.regex_samples import sample_text

Number = int | float

_SMALL_INTEGERS = (0, 1, -1, 2, 3, -2, 4, 5, 7, 10, 100)
_BOUNDARIES = (8, 12, 24, 32, 60, 64, 100, 128, 256, 365, 1000, 1024, 3600, 2**16, 2**31, 2**53, 2**63)
_SPECIAL_FLOATS = (0.0, -0.0, 0.5, -0.5, 1.0, -1.5, 0.1, 2.5, 0.999999, 1e-9, 1e18, math.inf, -math.inf, math.nan)
_SPECIAL_TEXTS = (
    *" \n\t\r\\/'\",.:;-_+=*?!#$%&@|()[]{}<>~^`0",
    *("  ", "\r\n", "\n\n", "..", "--", "//", "::", "%20", "%2B", "%s", "{}", "{0}", "&amp;", "<b>", "\\n", "00", "-1"),
    *("\x00", "\x0c", "\x1b[31m", "\xa0", "\u200b", "\u2028", "\ufeff", "é", "e\u0301", "ß", "İ", "中", "😀", "²", "٣"),
)
# Each of these matches an ASCII character under case folding or under a regular expression's `\d`.
_LOOKALIKES = {"i": "ı", "s": "ſ", "k": "\u212a", "0": "０", "1": "１", "2": "２"}
_MAX_TEXT_LENGTH = 400
_CHANCE_OF_PATTERN = 0.35
_WORD = re.compile(r"[^\W\d_]+|\d+|\s+|.", re.DOTALL)


class LiteralVariations:
    def __init__(self, constants: Constants, generator: random.Random) -> None:
        self._constants = constants
        self._random = generator
        self.known_texts: list[str] = []
        """The strings that the seeds use."""

    def known_text(self) -> str:
        return self._random.choice(self.known_texts or ["abc"])

    def number(self, value: Number) -> Number:
        """Return another number of the same type."""
        choice = self._random.choice
        constant = choice(self._constants.numbers or _BOUNDARIES)
        boundary = choice([constant, constant, choice(_BOUNDARIES), 10 ** self._random.randint(1, 40)])
        power = boundary ** self._random.randint(2, 4) if abs(boundary) < 1e6 else boundary
        options: list[Number] = [choice(_SMALL_INTEGERS), choice(_SMALL_INTEGERS), -value, constant]
        options += [value + choice([-1, 1]), value * choice([2, 10, 1000]), value / choice([2, 10, 1000])]
        options += [choice([boundary, power, -boundary]) + choice([-1, -1, 0, 1]), self._random.randint(-20, 100)]
        if isinstance(value, float):
            options += [choice(_SPECIAL_FLOATS), choice(_SPECIAL_FLOATS), boundary * choice([0.99999, 1.00001])]
            return float(choice(options))
        result = choice(options)
        return int(result) if math.isfinite(result) else 0

    def text(self, value: str) -> str:
        """Return an edited string, or one that a changed regular expression is about."""
        choice = self._random.choice
        if self._constants.patterns and self._random.random() < _CHANCE_OF_PATTERN:
            sample = sample_text(choice(self._constants.patterns), self._random)
            value = choice([sample, sample, sample, value + sample, sample + value])
            value = choice([value, self._with_lookalike(value)])
            if self._random.random() < 0.5:
                return value
        words = _WORD.findall(value) or [""]
        index = choice([0, len(words) - 1, self._random.randrange(len(words)), self._random.randrange(len(words))])
        word = words[index]
        other_text = self.known_text()
        token = choice([choice(_SPECIAL_TEXTS), choice(self._constants.strings or _SPECIAL_TEXTS)])
        token = choice([token, token, token, choice(_WORD.findall(other_text) or [token])])

        def with_word(new_word: str) -> str:
            return "".join([*words[:index], new_word, *words[index + 1 :]])

        edits: list[Callable[[], str]] = [
            lambda: choice(["", "", " ", token, token, other_text]),
            lambda: value + choice([token, token, "\n", " "]),
            lambda: token + value,
            lambda: with_word(word + token),
            lambda: with_word(word + token + choice(self._constants.strings or _SPECIAL_TEXTS)),
            lambda: with_word(token),
            lambda: with_word(choice(["", word * 2])),
            lambda: with_word(str(self.number(int(word))) if word.isdecimal() else word.swapcase()),
            lambda: choice([value.lower(), value.upper(), with_word(word.swapcase()), with_word(word.title())]),
            lambda: self._with_lookalike(value),
            lambda: choice(["".join(words[:index]), "".join(words[index:]), value + token + value]),
            lambda: choice(["".join(words[:index]) + other_text, value + token + other_text, token + value + token]),
        ]
        return choice(edits)()[:_MAX_TEXT_LENGTH]

    def _with_lookalike(self, value: str) -> str:
        positions = [index for index, character in enumerate(value) if character in _LOOKALIKES]
        if not positions:
            return value + self._random.choice(list(_LOOKALIKES.values()))
        index = self._random.choice(positions)
        return value[:index] + _LOOKALIKES[value[index]] + value[index + 1 :]


def number_source(value: Number) -> str:
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
