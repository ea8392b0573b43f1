"""The plain text in a regular expression. Searching for it is many times faster than trying the expression."""

import re
from collections.abc import Iterator
from functools import cache

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]])+\]|\{[\d,]+\}|\(\?(?:P<\w+>|<?[=!]|:)|.")


@cache
def literals(pattern: str) -> list[str]:
    """Texts of which every match holds at least one: as long as can be found, and at worst the empty one."""
    return _branches(iter(_TOKEN.findall(pattern)))


def _branches(tokens: Iterator[str]) -> list[str]:
    """Consumes the tokens up to the end of the group."""
    found: list[str] = []
    choices, run = [[""]], ""  # of the current branch: what would do, and the plain text being read
    for token in tokens:
        if token in ("|", ")"):
            found += _best([*choices, [run]])
            if token == ")":
                return found
            choices, run = [[""]], ""
        elif token in ("?", "*") or token[0] == "{":  # what came last is optional
            choices, run = ([*choices, [run[:-1]], [""]] if run else [*choices[:-1], [""]]), ""
        elif token[0] == "(":
            inside = _branches(tokens)
            choices, run = [*choices, [run], [""] if token[-1] in "=!" else inside], ""
        elif token in "^$.+" or token[0] == "[" or (token[0] == "\\" and token[1].isalnum()):
            choices, run = [*choices, [run], [""]], ""
        else:
            run += token[-1]
    return found + _best([*choices, [run]])


def _best(choices: list[list[str]]) -> list[str]:
    return max(choices, key=lambda texts: min(len(text.strip().encode()) for text in texts) - len(texts) / 4)
