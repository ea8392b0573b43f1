"""The part of a change that its tests are meant to notice, and the tests that are in a position to."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from checks.model.change import ChangedFile
from checks.model.languages import PYTHON, language
from checks.model.project import is_named_like
from checks.model.reach import MODULE, declared, file_of
from checks.sources.python_text import first_lines, owners, statements, without_prose
from checks.sources.python_units import differing, read_units
from checks.steps.measure import source_files
from checks.steps.variants import Ran
from checks.steps.work import Work
from checks.testing.selection import SETTINGS

_DECLARATION = re.compile(r"\s*(?:@|(?:async|def|class|import|from)\b)")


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

    def changed_tests(self, ran: Ran) -> list[str]:
        """Test functions. Where a table or a fixture of a file changed, those of its tests that reach the source."""
        tests: list[str] = []
        for file in self.work.change.files:
            if own := [test for test in ran.functions if file_of(test) == file.path]:
                names = {f"{file.path}::{name.replace('.', '::')}" for name in self._touched(file)}
                tests += [test for test in own if test in names or file.status == "added"]
                tests += [test for test in self.covering(ran) if file_of(test) == file.path] if names - set(own) else []
        return list(dict.fromkeys(tests))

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
