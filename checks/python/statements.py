"""Says which statement, and which function or class, each line of Python source belongs to."""

from collections.abc import Iterable

from checks.python.parser import SourceParser
from checks.python.syntax import MAX_PARSED_CHARACTERS
from checks.standalone.paddock_checks_extract import try_extract
from checks.standalone.paddock_checks_statements import (
    Definition,
    Statement,
    extract_statements,
    tokenize_statements,
)


def read_statements(source: str, parser: SourceParser) -> list[Statement]:
    """Return the statements of `source`. If it cannot be parsed, return an estimate that leaves no line of code out."""
    statements = parser.extract(extract_statements, source)
    if statements is None and len(source) <= MAX_PARSED_CHARACTERS:
        statements = try_extract(tokenize_statements, source)  # most new syntax is made of the old tokens
    if statements is None:
        statements = _statements_by_indentation(source)
    return statements


def statement_first_lines(source: str, parser: SourceParser | None = None) -> dict[int, int]:
    """Return, for each line of code, the line on which its statement starts."""
    first_lines: dict[int, int] = {}
    for statement in read_statements(source, parser or SourceParser()):
        first_lines.update(dict.fromkeys(statement.lines, statement.lines[0]))
    return first_lines


def differs_in_code(old_source: str, new_source: str, parser: SourceParser) -> bool:
    """Return whether two versions differ in more than comments, docstrings and blank lines."""
    old, new = parser.extract_all(extract_statements, [old_source, new_source])
    if old is None or new is None:
        return True
    return _code_without_docstrings(old) != _code_without_docstrings(new)


def definitions_by_line(definitions: Iterable[Definition]) -> dict[int, Definition]:
    """Return the innermost definition around each line, from the first decorator to the end of the body."""
    by_line: dict[int, Definition] = {}
    for definition in definitions:  # a method comes after its class, and so replaces it
        by_line.update(dict.fromkeys(range(definition.first_line, definition.last_line + 1), definition))
    return by_line


def is_blank_or_comment(line: str) -> bool:
    """Judge one line without its context, so a line inside a string may be taken for a comment."""
    text = line.lstrip()
    return not text or text.startswith("#")


def _code_without_docstrings(statements: list[Statement]) -> list[str]:
    return [statement.code for statement in statements if statement.kind != "string"]


def _statements_by_indentation(source: str) -> list[Statement]:
    """Take a line to continue a statement if it closes a bracket, or is indented without following a colon."""
    source_lines = source.split("\n")
    groups: list[list[int]] = []
    statement_indent = 0
    may_continue = False
    for number, line in enumerate(source_lines, start=1):
        if is_blank_or_comment(line):
            continue
        code = line.strip()
        indent = len(line) - len(line.lstrip())
        if may_continue and (indent > statement_indent or code.startswith((")", "]", "}"))):
            groups[-1].append(number)
        else:
            groups.append([number])
            statement_indent = indent
        may_continue = not code.endswith(":")

    statements = []
    for lines in groups:
        code = "\n".join(source_lines[number - 1] for number in lines)
        statements.append(Statement(lines, "other", code))
    return statements
