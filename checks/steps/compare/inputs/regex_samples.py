"""Makes strings that a regular expression probably matches, so that a change to a pattern is tried on such strings.

The pattern is only parsed and never run, since one from a pull request could take for ever.
"""

import random
import re
import warnings
from importlib import import_module
from typing import Any

# The standard library has no public interface to its parser. This module has had the same one since Python 3.11.
_parser = import_module("re._parser")

_CHARACTERS_OF_CATEGORY = {"DIGIT": "0123456789", "SPACE": " \t\n", "WORD": "aZ_1"}
_OTHER_CHARACTERS = "aZ1 .-_/"
_MAX_EXTRA_REPEATS = 2
_MAX_LENGTH = 200
_MIN_SPECIAL_CHARACTERS = 2
_SPECIAL_CHARACTER = re.compile(r"\\[dswbAZ.]|[\[(|+*?^$]")

Pattern = Any
"""The parser's result, a sequence of operations with their operands."""


def parse_pattern(text: str) -> Pattern | None:
    """Return None if the string does not look like a regular expression."""
    if len(_SPECIAL_CHARACTER.findall(text)) < _MIN_SPECIAL_CHARACTERS:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return _parser.parse(text, re.VERBOSE if "\n" in text else 0)
        except (re.error, RecursionError, OverflowError):
            return None


def sample_text(pattern: Pattern, generator: random.Random) -> str:
    text = ""
    for operation, operand in pattern:
        if len(text) < _MAX_LENGTH:
            text += _sample_operation(str(operation), operand, generator)
    return text


def _sample_operation(operation: str, operand: Any, generator: random.Random) -> str:
    if operation == "LITERAL":
        return chr(operand)
    if operation == "RANGE":
        return chr(generator.choice([*operand, generator.randint(*operand)]))
    if operation == "IN" and str(operand[0][0]) != "NEGATE":
        return sample_text([generator.choice(operand)], generator)
    if operation == "CATEGORY":
        return generator.choice(_CHARACTERS_OF_CATEGORY.get(str(operand).removeprefix("CATEGORY_"), _OTHER_CHARACTERS))
    if operation in ("ANY", "NOT_LITERAL", "IN"):
        return generator.choice(_OTHER_CHARACTERS)
    if operation == "BRANCH":
        return sample_text(generator.choice(operand[1]), generator)
    if operation == "SUBPATTERN":
        return sample_text(operand[-1], generator)
    if operation.endswith("_REPEAT"):
        minimum, maximum, body = operand
        text = ""
        for _ in range(min(maximum, _MAX_LENGTH, minimum + generator.randint(0, _MAX_EXTRA_REPEATS))):
            text += sample_text(body, generator) if len(text) < _MAX_LENGTH else ""
        return text
    is_lookbehind = operation == "ASSERT" and operand[0] < 0
    return sample_text(operand[1], generator) if is_lookbehind else ""
