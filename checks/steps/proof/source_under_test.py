"""The part of a change that its tests are meant to notice, and the tests that are in a position to."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from checks.context import RunContext
from checks.core.change import ChangedFile
from checks.core.languages import PYTHON, is_compiled, language_of
from checks.core.test_id import TestId
from checks.python.project import matches_file_pattern
from checks.python.statements import owners, statement_first_lines, statements, without_prose
from checks.python.units import MODULE, declared, differing, read_units
from checks.runner.variants import SuiteRun
from checks.selection.suites import SETTINGS_FILES

_DECLARATION = re.compile(r"\s*(?:@|(?:async|def|class|import|from)\b)")
_DEFINED_NAME = re.compile(r"\s*(?:(?:async def|def|class)\s+(\w+)|(?:self\.)?(\w+)\s*[:=])")


@dataclass(frozen=True)
class SourceUnderTest:
    context: RunContext
    _covering: dict[str, list[str]] = field(default_factory=dict)  # by suite

    @cached_property
    def files(self) -> list[ChangedFile]:
        """What is undone. The head's tests need the head's settings, and may read its documents."""
        context, project = self.context, self.context.project
        return [
            file
            for file in context.change.files
            if not project.is_test(file.path)
            if not (file.path in project.docs or matches_file_pattern(file.path, SETTINGS_FILES))
            or context.import_graph.modules_reading(file.path)
        ]

    @cached_property
    def behavioural_files(self) -> list[ChangedFile]:
        """Those that a test could be asked to notice: code or a package's data, and more than its comments."""
        context = self.context
        code = set(context.source_files(file.path for file in self.files))
        return [
            file
            for file in self.files
            if file.path in code
            or (is_compiled(file.path) and context.project.contains(file.path))
            or (
                not language_of(file.path)
                and context.import_graph.modules_reading(file.path)
                and file.path[-4:] != ".pyi"
            )
            if language_of(file.path) != PYTHON
            or file.old_path
            or without_prose(context.old_source(file)) != without_prose(context.project.source(file.path))
        ]

    def first_changed_line(self, file: ChangedFile) -> int | None:
        """Of the file's changed code, by choice within a function."""
        if file.status == "deleted":
            return None
        source = self.context.project.source(file.path)
        code = statement_first_lines(source) if language_of(file.path) == PYTHON else file.added_lines
        inside = read_units(source).of_line if language_of(file.path) == PYTHON else {}
        lines = sorted((line for line in file.added_lines if line in code), key=lambda line: line not in inside)
        return lines[0] if lines else file.new_line_number(file.removed_lines[0]) if file.removed_lines else None

    @cached_property
    def compiled_files(self) -> list[str]:
        """The undone files that take effect only through a build, which the scratch copy does not repeat."""
        return [file.path for file in self.files if is_compiled(file.path)]

    @cached_property
    def new_names(self) -> set[str]:
        """The names of the functions, classes and attributes whose definitions the change adds or edits."""
        lines = [line for file in self.files if language_of(file.path) == PYTHON for line in file.added_lines.values()]
        return {match[1] or match[2] for match in map(_DEFINED_NAME.match, lines) if match}

    def changed_tests(self, suite_run: SuiteRun) -> list[str]:
        """Returns the test functions that the change adds or edits, under each class that inherits them."""
        tests = []
        for file, own in self._changed_test_files(suite_run):
            touched = set(self._touched(file))
            defined = {each.name for each in owners(self.context.project.source(file.path)).values()}
            touched_methods = {name.rpartition(".")[2] for name in touched if "." in name}
            for name, test in own.items():
                inherited = name not in defined and name.rpartition(".")[2] in touched_methods
                if file.status == "added" or name in touched or inherited:
                    tests.append(test)
        return tests

    def tests_of_changed_fixtures(self, suite_run: SuiteRun) -> list[str]:
        """Returns the tests that reach the source, from the files in which a table, fixture or helper changed."""
        files = {
            file.path for file, own in self._changed_test_files(suite_run) if set(self._touched(file)) - own.keys()
        }
        return [test for test in self.covering_tests(suite_run) if TestId(test).path in files] if files else []

    def _changed_test_files(self, suite_run: SuiteRun) -> Iterator[tuple[ChangedFile, dict[str, str]]]:
        """Yields each changed file that has tests, with their ids by names such as `TestPool.test_free`."""
        for file in self.context.change.files:
            tests = [test for test in suite_run.test_functions if TestId(test).path == file.path]
            if tests:
                yield file, {test.partition("::")[2].replace("::", "."): test for test in tests}

    def covering_tests(self, suite_run: SuiteRun) -> list[str]:
        """The test functions that ran a changed function; all, where the change is of a kind that leaves no trace."""
        if suite_run.invocation.name not in self._covering:
            self._covering[suite_run.invocation.name] = self._reaching(suite_run)
        return self._covering[suite_run.invocation.name]

    def _reaching(self, suite_run: SuiteRun) -> list[str]:
        found: set[str] = set()
        for file in self.files:
            if not (
                suite_run.per_test_coverage
                and suite_run.per_test_coverage.lines
                and language_of(file.path) == PYTHON
                and file.status == "modified"
            ):
                return suite_run.test_functions
            units = read_units(self.context.project.source(file.path))
            names = differing(read_units(self.context.old_source(file)).outline, units.outline)
            lines = [line for line, name in units.of_line.items() if name in names]
            if (
                MODULE in names
                or any(map(declared, names))
                or suite_run.per_test_coverage.runs_on_import(file.path, lines)
            ):
                return suite_run.test_functions
            found.update(
                suite_run.per_test_coverage.tests_covering(file.path, lines), suite_run.per_test_coverage.untraceable
            )
        return [test for test in suite_run.test_functions if test in found]

    def changed_code_ran(self, suite_run: SuiteRun) -> bool:
        """Whether any changed statement but a definition ran. It is assumed where that cannot be seen."""
        for file in self.behavioural_files:
            if not (suite_run.per_test_coverage and language_of(file.path) == PYTHON):
                return bool(suite_run.test_functions)
            source = self.context.project.source(file.path)
            starts = {each.lines[0] for each in statements(source) if not _DECLARATION.match(each.head)}
            changed = {
                first for line, first in statement_first_lines(source).items() if line in file.added_lines
            } & starts
            if (
                not changed
                or suite_run.per_test_coverage.runs_on_import(file.path, changed)
                or suite_run.per_test_coverage.tests_covering(file.path, changed)
            ):
                return bool(suite_run.test_functions)
        return False

    def _touched(self, file: ChangedFile) -> Iterator[str]:
        """The functions in which lines came or went, and an empty name for any other statement."""
        for source, lines in (
            (self.context.project.source(file.path), file.added_lines),
            (self.context.old_source(file), file.removed_lines),
        ):
            owner, code = owners(source), statement_first_lines(source)
            yield from (owner[line].name if line in owner else "" for line in lines if line in code)
