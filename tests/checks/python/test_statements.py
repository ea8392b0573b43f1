"""Which statement and which function each line belongs to."""

import inspect
import sysconfig
from pathlib import Path

import pytest
from coverage.parser import PythonParser

from checks.python.parser import SourceParser
from checks.python.statements import differs_in_code, statement_first_lines
from checks.python.units import functions_by_line
from checks.standalone.paddock_checks_statements import extract_definitions


def standard_library_source(module):
    return Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text()


@pytest.mark.parametrize("module", ["dataclasses", "textwrap"])
def test_each_line_belongs_to_the_statement_that_coverage_py_says(module):
    source = standard_library_source(module)
    coverage_parser = PythonParser(source)
    coverage_parser.parse_source()
    first_lines = statement_first_lines(source)
    assert first_lines == {line: coverage_parser.first_line(line) for line in first_lines}
    assert coverage_parser.statements <= set(first_lines)


@pytest.mark.parametrize("module", ["functools", "contextlib"])
def test_each_function_is_entered_at_the_line_that_the_compiler_says(module):
    source = standard_library_source(module)
    expected = {}
    pending = [compile(source, module, "exec")]
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, type(code))]
        is_function = bool(code.co_flags & inspect.CO_NEWLOCALS)
        if is_function and "<" not in code.co_qualname:
            expected[-code.co_firstlineno] = code.co_qualname
    functions = functions_by_line(extract_definitions(source))
    assert {line: name for line, name in functions.items() if line < 0} == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x = (\n    1,\n\n    # remark\n    2)", {1: 1, 2: 1, 5: 1}),
        ("x = 1 + \\\r\n    2\r\n", {1: 1, 2: 1}),
        ("x = '''\n\n# text\n'''\n", {1: 1, 2: 1, 3: 1, 4: 1}),
        ("x\N{COMBINING ACUTE ACCENT} = (\n1)\n", {1: 1, 2: 1}),
        ("type Pair[T] = tuple[\nT, T]\n", {1: 1, 2: 1}),
        # The rest cannot be tokenized, and no line of code may be left out.
        ("def broken(:\n    return f(\n        1\n    )\nx = 1\n", {1: 1, 2: 2, 3: 2, 4: 2, 5: 5}),
        ("x = '''\ny = 1\n", {1: 1, 2: 2}),
    ],
)
def test_the_first_line_of_each_statement(source, expected):
    assert statement_first_lines(source) == expected


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        ("x = 1\n", '"""Docstring."""\n\nx = 1  # remark\r\n', False),
        ("x = '#a'\n", "x = '#b'\n", True),
        ("x = '''a \n'''\n", "x = '''a\n'''\n", True),
        ("if a:\n    b\nc\n", "if a:\n    b\n    c\n", True),
        ("f'{a()}'\n", "f'{b()}'\n", True),
        ("def broken(:\n", "def broken(:  # remark\n", True),
    ],
)
def test_only_comments_docstrings_and_blank_lines_are_not_code(old, new, differs):
    assert differs_in_code(old, new, SourceParser()) == differs
