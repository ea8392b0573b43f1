"""Splits a test file into units, so that adding or editing one test does not select all the others in its file.

Test code is not traced, so nothing is known about which tests use a helper or a fixture. Those stay in `MODULE_LEVEL`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection

from checks.core.change import ChangedFile
from checks.core.hashing import short_hash
from checks.core.test_id import SEPARATOR, TestId
from checks.python.parser import SourceParser
from checks.python.project import Project
from checks.python.units import MODULE_LEVEL
from checks.standalone.paddock_checks_statements import extract_definitions

TEST_PREFIX = "test "
"""Followed by a function's name, this is the unit of all test functions with that name, in any class of one file."""

_NAME_LIKE_A_TEST = re.compile(r"\btest\w*")


def hash_test_file_units(source: str, parser: SourceParser) -> dict[str, str]:
    """Return a hash of each unit. A function that the file mentions again, as by calling it, is not a test."""
    definitions = parser.extract(extract_definitions, source) or []
    functions = [definition for definition in definitions if definition.kind == "function"]
    times_defined = Counter(function.name.rpartition(".")[2] for function in functions)
    times_mentioned = Counter(_NAME_LIKE_A_TEST.findall(source))

    lines = source.split("\n")
    units: dict[str, list[str]] = defaultdict(list)
    other_code = []
    next_index = 0
    for function in functions:
        name = function.name.rpartition(".")[2]
        code = "\n".join(lines[function.first_line - 1 : function.last_line])
        decorators = code.partition(f"def {name}")[0]
        if times_mentioned[name] == times_defined[name] and "fixture" not in decorators:
            units[TEST_PREFIX + name] += [function.name, code]
            other_code.append("\n".join(lines[next_index : function.first_line - 1]))
            next_index = function.last_line
    other_code.append("\n".join(lines[next_index:]))
    units[MODULE_LEVEL] = [code.strip("\r\n") for code in other_code if code.strip()]
    return {unit: short_hash("\n".join(parts)) for unit, parts in units.items()}


def edited_test_names(units: Collection[str]) -> list[str]:
    return [unit.removeprefix(TEST_PREFIX) for unit in units if unit.startswith(TEST_PREFIX)]


def predict_added_tests(file: ChangedFile, project: Project) -> list[TestId]:
    """Return the IDs that pytest is likely to give to the test functions which a change adds to a file."""
    tests = []
    for definition in project.parser.extract(extract_definitions, project.source(file.path)) or []:
        is_test = definition.kind == "function" and definition.name.rpartition(".")[2].startswith("test")
        if is_test and definition.first_line in file.added_lines:
            tests.append(TestId(file.path + SEPARATOR + definition.name.replace(".", SEPARATOR)))
    return tests
