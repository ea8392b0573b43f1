"""Follows a change through the functions that keep their results: only the first test to ask was seen to run it."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cache

from checks.model.project import Project
from checks.model.reach import MODULE, OPENED, Snapshot, Unit
from checks.testing.imports import ImportGraph

_DECORATED = re.compile(r"^\s*@[\w.]*(?:cache|memoi[sz]e)", re.MULTILINE | re.IGNORECASE)
_GLOBAL = re.compile(r"^\s*global\s+([\w, ]*)", re.MULTILINE)
_TABLE = re.compile(r"(?<![.\w])(\w*(?:cache|memo)\w*)(?:\[|\.get|\.setdefault)", re.IGNORECASE)
_LISTS_NAMES = re.compile(r"^\s*(?:from\s+[\w.]+\s+import|__all__\s*=)\s*(?:[(\[][^)\]]*|.*)", re.MULTILINE)


@dataclass
class Spread:
    """Where a result that depends on the change may be used."""

    units: set[int]  # places in the snapshot
    files: set[str] = field(default_factory=set)  # by whatever imports one of these


class Caches:
    def __init__(self, snapshot: Snapshot, project: Project, graph: ImportGraph, text: Callable[[Unit], str]) -> None:
        self._snapshot, self._project, self._graph = snapshot, project, graph
        self._source, self._text = cache(project.source), text
        self._words = cache(lambda at: set(re.findall(r"\w+", text(snapshot.units[at]))))

    def spread(self, edited: Collection[int]) -> Spread:
        """A kept result reaches the code that names the cached function, or the variable that holds it."""
        found, followed = Spread(set(edited)), set[int]()
        while keepers := self._keepers(found.units) - followed:
            followed |= keepers
            for path, function in (self._snapshot.units[at] for at in keepers):
                text = self._text((path, function))
                names = {*re.findall(r"\w+", " ".join(_GLOBAL.findall(text))), *_TABLE.findall(text)}
                names |= {function} if _DECORATED.search(text) else set()
                # A library may call a method that nothing here names.
                if any("." in name or not self._follow(name, found) for name in names):
                    found.files.add(path)
        return found

    def in_tests(self, files: Iterable[str]) -> set[str]:
        """Those of these test files and their helpers that keep results. Untraced, they may keep anything."""
        queue = list(found := set(files))
        while queue:
            queue += (more := set(filter(self._project.is_test, self._graph.imports.get(queue.pop(), ()))) - found)
            found |= more
        return {path for path in found if _DECORATED.search(source := self._source(path)) or _GLOBAL.search(source)}

    def _follow(self, name: str, found: Spread) -> bool:
        """False if an import gives it another name or puts it somewhere."""
        word = re.compile(rf"\b{name}\b")
        definition = re.compile(rf"^\s*(?:(?:async )?def {name}\b|{name}\s*[:=])", re.MULTILINE)
        naming = {
            path for path in self._graph.imports if name in self._source(path) and word.search(self._source(path))
        }
        found.files |= (tests := set(filter(self._project.is_test, naming)))
        units = enumerate(self._snapshot.units)
        found.units |= {
            at for at, unit in units if unit[0] in naming and _is_function(unit) and name in self._words(at)
        }
        return not any(
            re.search(rf"\b{name}\s+as\s+(?!{name}\b)", self._source(path))
            or word.search(definition.sub("", _LISTS_NAMES.sub("", self._text((path, MODULE)))))
            for path in naming - tests
        )

    def _keepers(self, edited: set[int]) -> set[int]:
        """The functions that keep their results, and are edited or may call one that is."""
        snapshot, units = self._snapshot, self._snapshot.units
        runs = [*(entry.units for entry in snapshot.tests.values()), *snapshot.collecting.values()]
        together = {at for run in runs if not edited.isdisjoint(run) for at in run}
        others = {at for at in together if _is_function(units[at])}
        # There is no telling which function opened a file.
        callers = set(others) if any(units[at][1] == OPENED for at in edited) else others & edited
        queue = list(callers)
        while queue and (others := others - callers):
            *owner, name = units[queue.pop()][1].split(".")
            called = owner[-1] if owner and name.startswith("__") else name  # a special method comes with its class
            queue += (found := {at for at in others if called in self._words(at)})
            callers |= found
        return {
            at for at in callers if any(each.search(self._text(units[at])) for each in (_DECORATED, _GLOBAL, _TABLE))
        }


def _is_function(unit: Unit) -> bool:
    return unit[1] not in (MODULE, OPENED)
