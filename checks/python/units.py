"""Splits a Python file into units, which are the parts that can change independently of each other.

The test history records which units each test used, and the proof asks which units a change edits. A unit is named by a
string that is unique in its file:

| Name            | The unit                                                                                 |
|-----------------|------------------------------------------------------------------------------------------|
| `Pool.free`     | The body of that function                                                                |
| `def Pool.free` | Its signature                                                                            |
| `doc Pool.free` | Its docstring                                                                            |
| `MODULE_LEVEL`  | All other code, which runs on import. Also the whole of a file that is not split at all  |
| `RAW_CONTENT`   | The bytes of a file that was opened as data, or the entries of a folder that was listed  |

A signature or a docstring is called a declaration. It is evaluated on import, whether or not the function is called.
"""

import builtins
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from checks.core.hashing import short_hash
from checks.python.parser import SourceParser
from checks.python.statements import definitions_by_line
from checks.standalone.paddock_checks_statements import Definition, Statement, extract_definitions, extract_statements

MODULE_LEVEL = ""
RAW_CONTENT = "*"
SIGNATURE_PREFIX = "def "
DOCSTRING_PREFIX = "doc "

UnitId = tuple[str, str]
"""The path of a file, and the name of a unit in it."""
UnitHashes = Mapping[str, str]
"""A hash of each unit of one file, by the unit's name. A file that does not exist has none."""
UnitsByPath = Mapping[str, Collection[str]]
"""The names of some units, by the path of their file."""

_NEXT_DEFINITION = "\0\n"  # separates the definitions of one name, such as a property's getter and setter
_WORD = re.compile(r"\w+")


def declared_function(unit: str) -> str | None:
    """Return the function whose signature or docstring the unit is, or None for any other unit."""
    if unit.startswith((SIGNATURE_PREFIX, DOCSTRING_PREFIX)):
        return unit.partition(" ")[2]
    return None


def words_in(text: str) -> set[str]:
    """Return every word in some code, including those in its strings, which may name a function too."""
    return set(_WORD.findall(text))


def functions_by_line(definitions: Iterable[Definition]) -> dict[int, str]:
    """Return the function that each line number in coverage.py's data belongs to.

    coverage.py records the entry into a function as the negated number of its first line.
    """
    by_line: dict[int, str] = {}
    for function in definitions:
        if function.kind == "function":
            by_line.update(dict.fromkeys(range(function.body_line, function.last_line + 1), function.name))
            if function.first_line > 1:  # -1 is also the entry into the module
                by_line[-function.first_line] = function.name
    return by_line


def hash_units(source: str, parser: SourceParser) -> dict[str, str]:
    return {unit: short_hash(code) for unit, code in split_into_units(source, parser).items()}


def changed_units(old: UnitHashes, new: UnitHashes) -> set[str]:
    """Return the units of `old` that differ in `new`. Removing a function counts as a change at module level."""
    changed = set()
    for unit in {*old, MODULE_LEVEL}:
        if old.get(unit) != new.get(unit):
            is_removed_declaration = declared_function(unit) and unit not in new
            changed.add(MODULE_LEVEL if is_removed_declaration else unit)
    return changed


def split_into_units(source: str, parser: SourceParser) -> dict[str, str]:
    """Return the code of each unit. A file that cannot be parsed is one unit, so any edit affects all its users."""
    definitions = parser.extract(extract_definitions, source)
    statements = parser.extract(extract_statements, source)
    if definitions is None or statements is None:
        return {MODULE_LEVEL: source}

    source_lines = source.split("\n")
    enclosing = definitions_by_line(definitions)
    units: dict[str, str] = defaultdict(str, {MODULE_LEVEL: ""})
    for statement in statements:
        code = "".join(source_lines[line - 1].removesuffix("\r") + "\n" for line in statement.lines)
        definition = enclosing.get(statement.lines[-1])
        if definition is None or definition.kind == "class":
            units[MODULE_LEVEL] += code
        elif statement.lines[-1] < definition.body_line:
            _add_header(units, definition, code)
        else:
            _add_body_statement(units, definition, statement, code)

    for name in _functions_that_may_shadow(definitions, statements, units[MODULE_LEVEL]):
        units[MODULE_LEVEL] += f"def {name}\n"
    return dict(units)


def _add_header(units: dict[str, str], function: Definition, code: str) -> None:
    """Add a function's `def` line or one of its decorators."""
    units[function.name] += _NEXT_DEFINITION
    if function.has_side_effects:
        units[MODULE_LEVEL] += code
        return
    units[SIGNATURE_PREFIX + function.name] += code
    units[DOCSTRING_PREFIX + function.name] += _NEXT_DEFINITION
    if function.is_indented:  # a new method may override an inherited one
        units[MODULE_LEVEL] += code.partition("(")[0] + "\n"


def _add_body_statement(units: dict[str, str], function: Definition, statement: Statement, code: str) -> None:
    units[function.name] += code
    is_docstring = statement.kind == "string" and statement.lines[0] == function.body_line
    if is_docstring:  # other code may read it without calling the function
        units[MODULE_LEVEL if function.has_side_effects else DOCSTRING_PREFIX + function.name] += code


def _functions_that_may_shadow(
    definitions: list[Definition], statements: list[Statement], module_level_code: str
) -> list[str]:
    """Return the functions that may hide a builtin or an imported name, so that adding one affects the whole module."""
    functions = [definition.name for definition in definitions if definition.kind == "function"]
    if any(statement.kind == "star-import" for statement in statements):  # it may bring in any name
        return functions
    names_in_use = words_in(module_level_code).union(dir(builtins))
    return [name for name in functions if name in names_in_use]
