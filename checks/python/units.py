"""Cuts Python source into units: each function's body and declarations, and the rest, which runs on import."""

import builtins
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from checks.core.hashing import short_hash
from checks.python.statements import is_string, owners, statements

# A unit is the part of a file that can change alone: the body of a function, by its name, or one of these.
MODULE = ""  # all that runs on import; and the whole of a file that is not Python

OPENED = "*"  # a file that was read as data, or a folder that was listed

DOCSTRING, SIGNATURE = "doc ", "def "  # and the name of a function: its declarations, which are made on import

Unit = tuple[str, str]  # a path, and that name

Outline = Mapping[str, str]  # a digest of each unit of one file

Edits = Mapping[str, Collection[str]]  # the units that differ, by path


def declared(name: str) -> str:
    """The function of which a unit is a declaration, if it is one."""
    return name.partition(" ")[2]


_PLAIN_FUNCTION = re.compile(r"\s*(?:async\s+)?def\s+(?!__)\w+")
_STAR_IMPORT = re.compile(r"\bimport\s*\*")
_RUNS_CODE = re.compile(r"[\w\])]\(|:=")  # in a default or an annotation


@dataclass(frozen=True)
class Units:
    bodies: dict[str, str]
    headers: dict[str, str]  # each function's decorators and signature
    of_line: dict[int, str]  # as coverage.py numbers them: a function is entered at its first line, negated

    @cached_property
    def outline(self) -> dict[str, str]:
        return {name: short_hash(text) for name, text in self.bodies.items()}


def read_units(source: str) -> Units:
    rows, owner = source.split("\n"), owners(source)
    bodies: dict[str, str] = defaultdict(str, {MODULE: ""})
    headers: dict[str, str] = defaultdict(str)
    of_line: dict[int, str] = {}
    inside, depth, decorated = None, 0, False  # the function whose header has passed, and that header's indentation
    plain = False  # making that function has no other effect: no decorator is handed it, and its header calls nothing
    opening = False  # the next statement is a function's first
    for lines, head in statements(source):
        text, indent = (
            "".join(rows[line - 1].removesuffix("\r") + "\n" for line in lines),
            len(head) - len(head.lstrip()),
        )
        name = definition.name if (definition := owner.get(lines[0])) and definition.kind == "function" else None
        is_doc, opening = opening and is_string(head), False  # others may read it without calling the function
        if name and name == inside and indent > depth:
            if is_doc:
                bodies[DOCSTRING + name if plain else MODULE] += text
            bodies[name] += text
            of_line.update(dict.fromkeys(lines, name))
            continue
        is_decorator = head.lstrip().startswith("@")
        if name:
            opening = True
            headers[name] += text
            bodies[name] += "\0\n"  # one name may have several definitions
            of_line.update((-line, name) for line in lines if line > 1)  # the module too is entered at its first line
        match = None if decorated else _PLAIN_FUNCTION.match(text)
        plain = bool(match and not _RUNS_CODE.search(text, match.end() + 1))
        if name and match and plain:
            bodies[SIGNATURE + name] += text
            bodies[DOCSTRING + name] += "\0"
            bodies[MODULE] += match[0] + "\n" if indent else ""  # a new method may override another
        else:
            bodies[MODULE] += text
        inside, depth, decorated = None if is_decorator else name, indent, is_decorator
    taken = {*re.findall(r"\w+", bodies[MODULE]), *dir(builtins)}  # a new function of such a name may hide something
    if _STAR_IMPORT.search(bodies[MODULE]):  # it may bring in any name
        taken.update(headers)
    bodies[MODULE] += "".join(f"def {name}\n" for name in headers if name in taken)
    return Units(dict(bodies), dict(headers), of_line)


def differing(old: Outline, new: Outline) -> set[str]:
    """The units of `old` that are not the same in `new`. A file that came or went has an empty outline."""
    changed = {name for name in {*old, MODULE} if old.get(name) != new.get(name)}
    return {MODULE if declared(name) and name not in new else name for name in changed}
