"""The part of a change that its tests should notice, and the tests that are able to notice it.

The proof reverts this part to the merge base, runs those tests, and expects one of them to fail.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from checks.context import RunContext
from checks.core.change import ChangedFile
from checks.core.languages import PYTHON, is_compiled, language_of
from checks.core.test_id import SEPARATOR, TestId
from checks.python.project import matches_file_pattern
from checks.python.statements import definitions_by_line, differs_in_code, read_statements, statement_first_lines
from checks.python.units import (
    MODULE_LEVEL,
    changed_units,
    declared_function,
    functions_by_line,
    hash_units,
    words_in,
)
from checks.runner.variants import SuiteRun
from checks.selection.suites import SETTINGS_FILES
from checks.standalone.paddock_checks_names import extract_name_uses
from checks.standalone.paddock_checks_statements import Definition, extract_definitions

# These statements run on import, so that they ran does not show that a test uses the changed code.
_DEFINING_STATEMENTS = ("decorator", "header", "import", "star-import")


@dataclass(frozen=True)
class SourceUnderTest:
    context: RunContext
    _covering_tests_by_suite: dict[str, list[TestId]] = field(default_factory=dict)

    @cached_property
    def files(self) -> list[ChangedFile]:
        """The changed files that the proof reverts."""
        return [file for file in self.context.change.files if self._is_reverted(file.path)]

    @cached_property
    def behavioural_files(self) -> list[ChangedFile]:
        """The reverted files whose change a test could notice: code or package data, and more than its comments."""
        source_files = set(self.context.source_files(file.path for file in self.files))
        behavioural = []
        for file in self.files:
            is_code = file.path in source_files or (is_compiled(file.path) and self.context.project.contains(file.path))
            if (is_code or self._is_package_data(file.path)) and not self._changes_only_comments(file):
                behavioural.append(file)
        return behavioural

    @cached_property
    def compiled_files(self) -> list[str]:
        """The reverted files that take effect only through a build, if the policy has no command to repeat that."""
        if self.context.build:
            return []
        return [file.path for file in self.files if is_compiled(file.path)]

    @cached_property
    def new_names(self) -> set[str]:
        """The names of the functions, classes, variables and attributes whose definitions the change adds or edits."""
        project = self.context.project
        names: set[str] = set()
        for file in self.files:
            if language_of(file.path) != PYTHON or not file.added_lines:
                continue
            uses = project.parser.extract(extract_name_uses, project.source(file.path))
            if uses is None:
                names.update(words_in("\n".join(file.added_lines.values())))
            else:
                names.update(name for line, name in uses.defined if line in file.added_lines)
        return names

    def first_changed_line(self, file: ChangedFile) -> int | None:
        """Return the line at which to report the file: its first changed code, preferably inside a function."""
        if file.status == "deleted":
            return None
        lines = list(file.added_lines)
        if language_of(file.path) == PYTHON:
            code_lines = self.context.project.statement_first_lines(file.path)
            function_lines = functions_by_line(self._definitions(self.context.project.source(file.path)))
            lines = [line for line in lines if line in code_lines]
            lines = [line for line in lines if line in function_lines] or lines
        if lines:
            return lines[0]
        if file.removed_lines:
            return file.new_line_number(file.removed_lines[0])
        return None

    def changed_tests(self, suite_run: SuiteRun) -> list[TestId]:
        """Return the test functions that the change adds or edits, under each class that inherits them."""
        changed: list[TestId] = []
        for file, tests_by_name in self._changed_test_files(suite_run):
            edited = self._edited_definitions(file)
            edited_methods = {name.rpartition(".")[2] for name in edited if "." in name}
            defined = {definition.name for definition in self._definitions(self.context.project.source(file.path))}
            for name, test in tests_by_name.items():
                inherits_edited_method = name not in defined and name.rpartition(".")[2] in edited_methods
                if file.status == "added" or name in edited or inherits_edited_method:
                    changed.append(test)
        return changed

    def tests_of_changed_fixtures(self, suite_run: SuiteRun) -> list[TestId]:
        """Return the tests that cover the change, from the files in which a fixture, helper or constant changed."""
        paths = set()
        for file, tests_by_name in self._changed_test_files(suite_run):
            if self._edited_definitions(file).difference(tests_by_name):
                paths.add(file.path)
        if not paths:
            return []
        return [test for test in self.covering_tests(suite_run) if test.path in paths]

    def covering_tests(self, suite_run: SuiteRun) -> list[TestId]:
        """Return the test functions that ran a changed function, or all of them if coverage cannot tell which did."""
        suite = suite_run.invocation.name
        if suite not in self._covering_tests_by_suite:
            self._covering_tests_by_suite[suite] = self._find_covering_tests(suite_run)
        return self._covering_tests_by_suite[suite]

    def changed_code_ran(self, suite_run: SuiteRun) -> bool:
        """Return whether the suite ran a changed statement. That is assumed wherever coverage cannot tell."""
        if not suite_run.test_functions:
            return False
        coverage = suite_run.per_test_coverage
        for file in self.behavioural_files:
            if coverage is None or language_of(file.path) != PYTHON:
                return True
            lines = self._changed_statement_lines(file)
            if not lines or coverage.runs_on_import(file.path, lines) or coverage.tests_covering(file.path, lines):
                return True
        return False

    def _is_reverted(self, path: str) -> bool:
        """Tests stay, and so do the settings that they need and the documents that they may read."""
        project = self.context.project
        if project.is_test(path):
            return False
        if path in project.docs or matches_file_pattern(path, SETTINGS_FILES):
            return bool(self.context.import_graph.modules_reading(path))  # inside a package, such a file is data
        return True

    def _is_package_data(self, path: str) -> bool:
        if language_of(path) or path.endswith(".pyi"):
            return False
        return bool(self.context.import_graph.modules_reading(path))

    def _changes_only_comments(self, file: ChangedFile) -> bool:
        """Docstrings and blank lines count as comments here. Renaming a module is more than that."""
        if language_of(file.path) != PYTHON or file.old_path:
            return False
        project = self.context.project
        return not differs_in_code(self.context.old_source(file), project.source(file.path), project.parser)

    def _find_covering_tests(self, suite_run: SuiteRun) -> list[TestId]:
        coverage = suite_run.per_test_coverage
        covering: set[str] = set()
        for file in self.files:
            if coverage is None or coverage.recorded_nothing:
                return suite_run.test_functions
            lines = self._lines_of_changed_functions(file)
            if lines is None or coverage.runs_on_import(file.path, lines):
                return suite_run.test_functions
            covering.update(coverage.tests_covering(file.path, lines), coverage.untraceable)
        return [test for test in suite_run.test_functions if test in covering]

    def _lines_of_changed_functions(self, file: ChangedFile) -> list[int] | None:
        """Return every line of each edited function, or None if more than the bodies of Python functions changed."""
        if language_of(file.path) != PYTHON or file.status != "modified":
            return None
        parser = self.context.project.parser
        source = self.context.project.source(file.path)
        units = changed_units(hash_units(self.context.old_source(file), parser), hash_units(source, parser))
        if MODULE_LEVEL in units or any(map(declared_function, units)):
            return None
        return [line for line, function in functions_by_line(self._definitions(source)).items() if function in units]

    def _changed_statement_lines(self, file: ChangedFile) -> set[int]:
        """Return the first line of each changed statement, other than imports and the headers of definitions."""
        project = self.context.project
        lines = set()
        for statement in read_statements(project.source(file.path), project.parser):
            is_changed = any(line in file.added_lines for line in statement.lines)
            if is_changed and statement.kind not in _DEFINING_STATEMENTS:
                lines.add(statement.lines[0])
        return lines

    def _changed_test_files(self, suite_run: SuiteRun) -> Iterator[tuple[ChangedFile, dict[str, TestId]]]:
        """Yield each changed file that has tests, with those tests by dotted names such as `TestPool.test_free`."""
        tests_by_file: dict[str, dict[str, TestId]] = {}
        for test in suite_run.test_functions:
            tests_by_file.setdefault(test.path, {})[test.name.replace(SEPARATOR, ".")] = test
        for file in self.context.change.files:
            if file.path in tests_by_file:
                yield file, tests_by_file[file.path]

    def _edited_definitions(self, file: ChangedFile) -> set[str]:
        """Return the functions and classes in which code was added or removed, and `MODULE_LEVEL` for other code."""
        added = self._definitions_at(self.context.project.source(file.path), list(file.added_lines))
        removed = self._definitions_at(self.context.old_source(file), file.removed_lines)
        return added | removed

    def _definitions_at(self, source: str, lines: list[int]) -> set[str]:
        if not lines:  # most changes only add to a test file, and parsing its old version takes time
            return set()
        code_lines = statement_first_lines(source, self.context.project.parser)
        enclosing = definitions_by_line(self._definitions(source))
        names = set()
        for line in lines:
            if line in code_lines:
                names.add(enclosing[line].name if line in enclosing else MODULE_LEVEL)
        return names

    def _definitions(self, source: str) -> list[Definition]:
        """Source that cannot be parsed has no definitions, so all of it counts as module-level code."""
        return self.context.project.parser.extract(extract_definitions, source) or []
