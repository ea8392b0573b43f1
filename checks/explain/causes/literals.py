"""Extracts literal text from a regular expression. Searching for that text is many times faster than matching.

The patterns come from `known.toml`, which lists the known causes of CI failures. Only the syntax that they use is
supported. In particular, a pattern must not set flags such as `(?i)`.
"""

import re
from collections.abc import Iterator
from functools import cache

# One element of a regular expression.
_TOKEN = re.compile(
    r"\\(?:x..|u.{4}|\d+)"  # a character given by its code, or a backreference
    r"|\\."  # any other escape, such as \d or \.
    r"|\[(?:\\.|[^\]])+\]"  # a character class, such as [a-z]
    r"|\{[\d,]+\}"  # a repetition count, such as {1,3}
    r"|\(\?(?:P<\w+>|<?[=!]|:)"  # the start of a named group, a lookaround or a non-capturing group
    r"|."
)
_LOOKAROUND_STARTS = ("(?=", "(?!", "(?<=", "(?<!")
# Every text contains the empty string, so this stands for a part of a pattern that has no literal text.
_NO_LITERAL = [""]
_BYTES_WORTH_ONE_MORE_LITERAL = 0.25  # an estimate


@cache
def required_literals(pattern: str) -> list[str]:
    """Return strings of which every match of `pattern` contains at least one.

    For example, `\\d+ errors? in` gives `[" error"]`, and `ab|cd` gives `["ab", "cd"]`. If the pattern has no literal
    text, the result is `[""]`.
    """
    return _literals_of_group(iter(_TOKEN.findall(pattern)))


def _literals_of_group(tokens: Iterator[str]) -> list[str]:
    """Consume the tokens up to the end of the current group, and return the literals of all its alternatives."""
    literals = []
    alternative = _Alternative()
    for token in tokens:
        if token == ")":
            break
        if token == "|":
            literals += alternative.best_literals()
            alternative = _Alternative()
        elif token in ("?", "*") or token.startswith("{"):
            alternative.drop_last_element()  # the element may occur zero times, so a match need not contain it
        elif token.startswith("("):
            group_literals = _literals_of_group(tokens)
            alternative.add_element(_NO_LITERAL if token in _LOOKAROUND_STARTS else group_literals)
        elif _is_literal_character(token):
            alternative.add_character(token[-1])
        else:
            alternative.add_element(_NO_LITERAL)
    return literals + alternative.best_literals()


def _is_literal_character(token: str) -> bool:
    if token.startswith("\\"):
        return not token[1].isalnum()  # an escaped dot is a literal, but an escaped letter is a class or an anchor
    return token not in ("^", "$", ".", "+") and not token.startswith("[")


class _Alternative:
    """Collects the candidates for one alternative of a pattern, which is the part between two `|`.

    A candidate is a list of strings of which every match of the alternative contains at least one.
    """

    def __init__(self) -> None:
        self._candidates = [_NO_LITERAL]
        self._characters = ""  # the literal characters since the last element of any other sort

    def add_character(self, character: str) -> None:
        self._characters += character

    def add_element(self, literals: list[str]) -> None:
        """Add a group, a character class or an anchor, which ends the current sequence of literal characters."""
        self._candidates += [[self._characters], literals]
        self._characters = ""

    def drop_last_element(self) -> None:
        if self._characters:
            self._characters = self._characters[:-1]
            self.add_element(_NO_LITERAL)
        else:
            self._candidates[-1] = _NO_LITERAL

    def best_literals(self) -> list[str]:
        return max([*self._candidates, [self._characters]], key=_rarity)


def _rarity(literals: list[str]) -> float:
    """Estimate how rare the lines are that contain one of `literals`. Longer strings are rarer, and so are fewer."""
    shortest = min(len(literal.strip().encode()) for literal in literals)
    return shortest - len(literals) * _BYTES_WORTH_ONE_MORE_LITERAL
