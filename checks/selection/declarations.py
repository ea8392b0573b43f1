"""Who can tell that a function's docstring or signature changed, without running the function.

Both are made on import, so any test might. But a function that the source only ever calls is never looked at.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from checks.context import RunContext
from checks.python.statements import without_strings
from checks.python.units import DOCSTRING, MODULE, Edits, Unit, Units, declared

_MOST_SEARCHED = 50  # each is a pass over the project
_IMPORT = re.compile(r"^[ \t]*from\s+[\w.]+\s+import\s*(?:\([^)]*\)|.*)", re.MULTILINE)
_LOOKS = re.compile(r"__doc__|__annotations__|getdoc|pydoc|doctest|signature\(|type_hints|argspec|autospec|\bspec=")
_WALKS = re.compile(r"getmembers|__dict__|\b(?:dir|vars|globals|getattr)\(")


@dataclass(frozen=True)
class Declarations:
    context: RunContext
    units: Callable[[str], Units]

    def resolved(self, edits: Edits) -> tuple[Edits, Edits]:
        """The edits with each declaration as its function, or else its module; and the code that may look at those."""
        own: dict[str, set[str]] = {
            path: {name for name in names if not declared(name)} for path, names in edits.items()
        }
        looking: dict[str, set[str]] = defaultdict(set)
        found = [(path, name) for path, names in edits.items() for name in names if declared(name)]
        for path, name in found:
            word = declared(name).rpartition(".")[2]
            if MODULE in own[path] or len(found) > _MOST_SEARCHED or not self._is_only_called(word):
                own[path].add(MODULE)
                continue
            own[path].add(declared(name))
            for file, unit in self._tests_of(word) if name.startswith(DOCSTRING) else self._callers(word):
                looking[file].add(unit)
        return own, looking

    def _is_only_called(self, word: str) -> bool:
        """One that the source never names is found by reflection, as the commands of `cmd.Cmd` are."""
        named = False
        for path, source in self._texts.items():
            if self.context.project.is_test(path) or word not in source:
                continue
            if _hands_on(word, source):
                return False
            named = named or bool(re.search(rf"(?<!def )\b{word}\b", without_strings(source)))
        return named and not self._reflects

    def _tests_of(self, word: str) -> Iterator[Unit]:
        for path, source in self._texts.items():
            if self.context.project.is_test(path):
                if _LOOKS.search(source) or (word in source and _hands_on(word, source)):
                    yield path, MODULE
            elif path in self._collected and word in source:  # it holds doctests
                yield path, MODULE

    def _callers(self, word: str) -> Iterator[Unit]:
        """A call that did not fit never entered the function."""
        mention = re.compile(rf"\b{word}\b")
        for path, source in self._texts.items():
            if self.context.project.is_test(path) or path in self._collected:
                if mention.search(source) or _LOOKS.search(source):
                    yield path, MODULE
            elif word in source:
                bodies = self.units(path).bodies
                yield from ((path, n) for n, text in bodies.items() if n and not declared(n) and mention.search(text))

    @cached_property
    def _reflects(self) -> bool:
        """Whether some source file may look at functions that it does not name."""
        sources = (source for path, source in self._texts.items() if not self.context.project.is_test(path))
        codes = (without_strings(source) for source in sources if _LOOKS.search(source))
        return any(_WALKS.search(code) for code in codes)

    @cached_property
    def _collected(self) -> set[str]:
        return {path for files in self.context.project.suite_files.values() for path in files}

    @cached_property
    def _texts(self) -> dict[str, str]:
        return {
            path: self.context.project.source(path) for path in {*self.context.import_graph.imports, *self._collected}
        }


def _hands_on(word: str, source: str) -> bool:
    """Whether the name is used other than to define, import or call it."""
    code = without_strings(source)
    renamed = re.search(rf"\b{word}\s+as\s+(?!{word}\b)", code)
    formatted = re.search(rf"\b{word}\.__", source)
    return bool(renamed or formatted or re.search(rf"\b{word}\b(?!\s*\()", _IMPORT.sub("", code)))
