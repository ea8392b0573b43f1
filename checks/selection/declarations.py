"""Works out which code can notice that a function's signature or docstring changed.

These two declarations are evaluated on import, so in general an edit to one affects every test that imports the module.
But if the source does nothing with the function except import and call it, only this code can notice the edit:

- the tests that ran the function;
- the test files that may inspect the function;
- for a signature, the function's callers, since a call with the wrong arguments fails before it enters the function.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from checks.context import RunContext
from checks.python.units import (
    DOCSTRING_PREFIX,
    MODULE_LEVEL,
    UnitId,
    UnitsByPath,
    declared_function,
    split_into_units,
    words_in,
)
from checks.standalone.paddock_checks_names import NameUses, extract_name_uses

_MAX_DECLARATIONS_SEARCHED = 50  # each one costs a pass over the project's source

# A file whose text has one of these may read a docstring or a signature.
_INSPECTION_MARKERS = (
    "__doc__",
    "__annotations__",
    "getdoc",
    "pydoc",
    "doctest",
    "signature(",
    "type_hints",
    "argspec",
    "autospec",
    "spec=",
)
# Code that uses one of these can get hold of a function without naming it.
_REFLECTION_NAMES = {"getmembers", "__dict__"}
_REFLECTION_CALLS = {"dir", "vars", "globals", "getattr", *_REFLECTION_NAMES}


@dataclass(frozen=True)
class ResolvedEdits:
    edited: UnitsByPath
    """The edited units, with each declaration replaced by its function, or else by the whole module."""
    readers: UnitsByPath
    """The units that were not edited, but that may notice an edited declaration."""


@dataclass(frozen=True)
class DeclarationResolver:
    context: RunContext

    def resolve(self, edits: UnitsByPath) -> ResolvedEdits:
        edited: dict[str, set[str]] = {}
        declarations = []
        for path, units in edits.items():
            edited[path] = {unit for unit in units if not declared_function(unit)}
            declarations += [(path, unit) for unit in units if declared_function(unit)]

        readers: dict[str, set[str]] = defaultdict(set)
        too_many = len(declarations) > _MAX_DECLARATIONS_SEARCHED
        for path, unit in declarations:
            function = declared_function(unit) or ""
            name = function.rpartition(".")[2]
            if too_many or MODULE_LEVEL in edited[path] or not self._is_only_called(name):
                edited[path].add(MODULE_LEVEL)
                continue
            edited[path].add(function)
            find_readers = self._docstring_readers if unit.startswith(DOCSTRING_PREFIX) else self._signature_readers
            for reader_path, reader_unit in find_readers(name):
                readers[reader_path].add(reader_unit)
        return ResolvedEdits(edited, readers)

    def _is_only_called(self, name: str) -> bool:
        """Return whether the source imports or calls the function, and does nothing else with it.

        A function that the source never names must be found by reflection, as the commands of a `cmd.Cmd` are.
        """
        paths = [path for path, source in self._source_files.items() if name in source]
        is_named = False
        for path, uses in self._name_uses(paths).items():
            if uses is None or _is_used_as_value(name, uses, self._source_files[path]):
                return False
            is_named = is_named or name in uses.called or name in uses.imported
        return is_named and not self._source_uses_reflection

    def _docstring_readers(self, name: str) -> Iterator[UnitId]:
        for path, source in self._test_files.items():
            if _may_inspect(source):
                yield path, MODULE_LEVEL
            elif name in source:
                uses = self.context.project.parser.extract(extract_name_uses, source)
                if uses is None or _is_used_as_value(name, uses, source):
                    yield path, MODULE_LEVEL
        for path, source in self._source_files.items():
            has_doctests = path in self.context.project.collected_files
            is_inspecting_document = not path.endswith(".py") and _may_inspect(source)
            if has_doctests and (name in source or is_inspecting_document):
                yield path, MODULE_LEVEL

    def _signature_readers(self, name: str) -> Iterator[UnitId]:
        project = self.context.project
        for path, source in self._reachable_files.items():
            if project.is_test(path) or path in project.collected_files:
                if _may_inspect(source) or (name in source and name in words_in(source)):
                    yield path, MODULE_LEVEL
            elif name in source:
                for unit, code in split_into_units(source, project.parser).items():
                    is_function_body = unit != MODULE_LEVEL and not declared_function(unit)
                    if is_function_body and name in words_in(code):
                        yield path, unit

    @cached_property
    def _source_uses_reflection(self) -> bool:
        """Whether some source file may inspect functions that it does not name."""
        inspecting = [path for path, source in self._source_files.items() if _may_inspect(source)]
        for uses in self._name_uses(inspecting).values():
            if uses is None or _REFLECTION_CALLS.intersection(uses.called):
                return True
            if _REFLECTION_NAMES.intersection([*uses.used_as_value, *uses.imported]):
                return True
        return False

    def _name_uses(self, paths: Iterable[str]) -> dict[str, NameUses | None]:
        """Return the uses in each Python file among `paths`, or None for one that cannot be parsed."""
        sources = {path: self._reachable_files[path] for path in paths if path.endswith(".py")}
        uses = self.context.project.parser.extract_all(extract_name_uses, list(sources.values()))
        return dict(zip(sources, uses, strict=True))

    @cached_property
    def _reachable_files(self) -> dict[str, str]:
        """The text of each file that the tests collect or import, by path."""
        return {path: self.context.project.source(path) for path in self.context.import_graph.imports}

    @cached_property
    def _test_files(self) -> dict[str, str]:
        return {path: text for path, text in self._reachable_files.items() if self.context.project.is_test(path)}

    @cached_property
    def _source_files(self) -> dict[str, str]:
        return {path: text for path, text in self._reachable_files.items() if path not in self._test_files}


def _may_inspect(source: str) -> bool:
    return any(marker in source for marker in _INSPECTION_MARKERS)


def _is_used_as_value(name: str, uses: NameUses, source: str) -> bool:
    """The text is searched too, because a format string such as "{total.__doc__}" can inspect a function."""
    return name in uses.used_as_value or f"{name}.__" in source
