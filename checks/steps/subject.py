"""The part of a change that its tests are meant to notice, and the tests that are in a position to."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from checks.model.change import ChangedFile
from checks.model.languages import PYTHON, is_compiled, language
from checks.model.project import is_named_like
from checks.model.reach import MODULE, declared, file_of
from checks.sources.python_text import first_lines, owners, statements, without_prose
from checks.sources.python_units import differing, read_units
from checks.steps.measure import source_files
from checks.steps.variants import Ran
from checks.steps.work import Work
from checks.testing.selection import SETTINGS

_DECLARATION = re.compile(r"\s*(?:@|(?:async|def|class|import|from)\b)")
_DEFINED_NAME = re.compile(r"\s*(?:(?:async def|def|class)\s+(\w+)|(?:self\.)?(\w+)\s*[:=])")


@dataclass(frozen=True)
class Subject:
    work: Work
    _covering: dict[str, list[str]] = field(default_factory=dict)  # by suite

    @cached_property
    def files(self) -> list[ChangedFile]:
        """What is undone. The head's tests need the head's settings, and may read its documents."""
        work, project = self.work, self.work.project
        return [
            file
            for file in work.change.files
            if not project.is_test(file.path)
            if not (file.path in project.docs or is_named_like(file.path, SETTINGS)) or work.graph.readers(file.path)
        ]

    @cached_property
    def behavioural(self) -> list[ChangedFile]:
        """Those that a test could be asked to notice: code or a package's data, and more than its comments."""
        work = self.work
        code = set(source_files(work, (file.path for file in self.files)))
        return [
            file
            for file in self.files
            if file.path in code
            or (is_compiled(file.path) and work.project.owns(file.path))
            or (not language(file.path) and work.graph.readers(file.path) and file.path[-4:] != ".pyi")
            if language(file.path) != PYTHON
            or file.old_path
            or without_prose(work.old_source(file)) != without_prose(work.project.source(file.path))
        ]

    def first_line(self, file: ChangedFile) -> int | None:
        """Of the file's changed code, by choice within a function."""
        if file.status == "deleted":
            return None
        source = self.work.project.source(file.path)
        code = first_lines(source) if language(file.path) == PYTHON else file.added
        inside = read_units(source).of_line if language(file.path) == PYTHON else {}
        lines = sorted((line for line in file.added if line in code), key=lambda line: line not in inside)
        return lines[0] if lines else file.line_for(file.removed[0]) if file.removed else None

    @cached_property
    def compiled_files(self) -> list[str]:
        """The undone files that take effect only through a build, which the scratch copy does not repeat."""
        return [file.path for file in self.files if is_compiled(file.path)]

    @cached_property
    def new_names(self) -> set[str]:
        """The names of the functions, classes and attributes whose definitions the change adds or edits."""
        lines = [line for file in self.files if language(file.path) == PYTHON for line in file.added.values()]
        return {match[1] or match[2] for match in map(_DEFINED_NAME.match, lines) if match}

    def changed_tests(self, ran: Ran) -> list[str]:
        """Returns the test functions that the change adds or edits, under each class that inherits them."""
        tests = []
        for file, own in self._changed_test_files(ran):
            touched = set(self._touched(file))
            defined = {each.name for each in owners(self.work.project.source(file.path)).values()}
            touched_methods = {name.rpartition(".")[2] for name in touched if "." in name}
            for name, test in own.items():
                inherited = name not in defined and name.rpartition(".")[2] in touched_methods
                if file.status == "added" or name in touched or inherited:
                    tests.append(test)
        return tests

    def tests_of_changed_fixtures(self, ran: Ran) -> list[str]:
        """Returns the tests that reach the source, from the files in which a table, fixture or helper changed."""
        files = {file.path for file, own in self._changed_test_files(ran) if set(self._touched(file)) - own.keys()}
        return [test for test in self.covering(ran) if file_of(test) in files] if files else []

    def _changed_test_files(self, ran: Ran) -> Iterator[tuple[ChangedFile, dict[str, str]]]:
        """Yields each changed file that has tests, with their ids by names such as `TestPool.test_free`."""
        for file in self.work.change.files:
            tests = [test for test in ran.functions if file_of(test) == file.path]
            if tests:
                yield file, {test.partition("::")[2].replace("::", "."): test for test in tests}

    def covering(self, ran: Ran) -> list[str]:
        """The test functions that ran a changed function; all, where the change is of a kind that leaves no trace."""
        if ran.invocation.name not in self._covering:
            self._covering[ran.invocation.name] = self._reaching(ran)
        return self._covering[ran.invocation.name]

    def _reaching(self, ran: Ran) -> list[str]:
        found: set[str] = set()
        for file in self.files:
            if not (ran.reach and ran.reach.lines and language(file.path) == PYTHON and file.status == "modified"):
                return ran.functions
            units = read_units(self.work.project.source(file.path))
            names = differing(read_units(self.work.old_source(file)).outline, units.outline)
            lines = [line for line, name in units.of_line.items() if name in names]
            if MODULE in names or any(map(declared, names)) or ran.reach.on_import(file.path, lines):
                return ran.functions
            found.update(ran.reach.running(file.path, lines), ran.reach.opaque)
        return [test for test in ran.functions if test in found]

    def was_run(self, ran: Ran) -> bool:
        """Whether any changed statement but a definition ran. It is assumed where that cannot be seen."""
        for file in self.behavioural:
            if not (ran.reach and language(file.path) == PYTHON):
                return bool(ran.functions)
            source = self.work.project.source(file.path)
            starts = {each.lines[0] for each in statements(source) if not _DECLARATION.match(each.head)}
            changed = {first for line, first in first_lines(source).items() if line in file.added} & starts
            if not changed or ran.reach.on_import(file.path, changed) or ran.reach.running(file.path, changed):
                return bool(ran.functions)
        return False

    def _touched(self, file: ChangedFile) -> Iterator[str]:
        """The functions in which lines came or went, and an empty name for any other statement."""
        for source, lines in (
            (self.work.project.source(file.path), file.added),
            (self.work.old_source(file), file.removed),
        ):
            owner, code = owners(source), first_lines(source)
            yield from (owner[line].name if line in owner else "" for line in lines if line in code)
