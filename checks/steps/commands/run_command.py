"""Runs one command in a copy of the working tree, and reads the result files that it wrote."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from checks.context import RunContext
from checks.core.errors import CannotCheck
from checks.core.paths import join_paths
from checks.core.report import CommandProblem, CommandResult
from checks.explain.junit import read_junit
from checks.explain.log_line import LogLine
from checks.explain.secrets import Secrets
from checks.git.command_copy import CommandCopy
from checks.python.interpreter import Interpreter
from checks.runner.overlay import create_overlay, overlay_environment
from checks.runner.shell import run_shell
from checks.steps.analyse.sarif import read_sarif
from checks.steps.command_outcome import describe_failure, log_text
from checks.steps.commands.policy import CommandPolicy
from checks.steps.commands.results import WrittenCoverage

_MAX_PROBLEMS = 20
_MAX_DETAIL_LINES = 30
_MAX_MESSAGE_CHARACTERS = 300


def run_command(
    context: RunContext, interpreter: Interpreter, copy: CommandCopy, name: str, command: CommandPolicy
) -> tuple[CommandResult, list[WrittenCoverage]]:
    top = copy.reset()
    project_in_copy = replace(context.project, top=top)
    files = _ResultFiles(context, top, name, command)
    files.delete_old_ones()
    in_copy = replace(interpreter, project=project_in_copy)
    overlay = create_overlay(in_copy, context.project.top, copy.scratch.overlay_folder, hides_source_roots=True)
    env = overlay_environment(overlay, {**context.change_variables, **command.env})
    shell = run_shell(command.run, project_in_copy.folder, env, command.timeout, copy.scratch.run_folder / "output.log")
    context.cache.write(f"logs/commands/{name}.log", log_text(shell))

    has_succeeded = shell.exit_code == 0
    files.read(shows_all_diagnostics=not has_succeeded)
    cause = excerpt = None
    if not has_succeeded:
        failure = describe_failure(shell, command.timeout, context.settings.say)
        cause, excerpt = files.with_repository_paths(failure.cause), files.with_repository_paths(failure.excerpt or "")
    elif files.errors:  # a command that failed may well have stopped before it wrote them
        cause = files.errors[0]
    try:
        rewritten, diff = copy.rewritten_files()
    except CannotCheck:  # the command has removed the copy's repository
        rewritten, diff = [], ""
    result = CommandResult(
        name=name,
        status="failed" if cause or files.failed or rewritten else "passed",
        seconds=round(shell.seconds, 2),
        cause=cause,
        excerpt=excerpt or None,
        passed=files.passed,
        failed=files.failed,
        skipped=files.skipped,
        failures=files.failures[:_MAX_PROBLEMS],
        diagnostics=files.diagnostics[:_MAX_PROBLEMS],
        rewritten=rewritten,
        diff=_masked(diff.splitlines()[:_MAX_DETAIL_LINES]) or None,
    )
    return result, files.coverage_reports


@dataclass
class _ResultFiles:
    context: RunContext
    top: Path
    name: str
    command: CommandPolicy
    passed: int = 0
    failed: int = 0
    skipped: int = 0
    failures: list[CommandProblem] = field(default_factory=list)
    diagnostics: list[CommandProblem] = field(default_factory=list)
    coverage_reports: list[WrittenCoverage] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """Why a file that the policy names is missing or useless."""
    old_files: dict[Path, int] = field(default_factory=dict)
    """The modification times of an earlier run's files that could not be deleted."""

    def delete_old_ones(self) -> None:
        """The working tree may hold the files of an earlier run, which must not pass for results."""
        for pattern in (*self.command.junit, *self.command.coverage, *self.command.sarif):
            for file in self._matching(pattern):
                if file.parent.resolve().is_relative_to(self.top):  # a large folder is only a link to the user's own
                    file.unlink()
                else:
                    self.old_files[file] = file.stat().st_mtime_ns

    def read(self, shows_all_diagnostics: bool) -> None:
        say = self.context.settings.say
        readers = {"junit": self._read_junit, "coverage": self._read_coverage, "sarif": self._read_sarif}
        for kind, read_file in readers.items():
            for pattern in vars(self.command)[kind]:
                files = [file for file in self._matching(pattern) if not self._is_old(file)]
                if not files:
                    self.errors.append(say("command.no-file", pattern=pattern))
                for file in files:
                    try:
                        read_file(file)
                    except ValueError as error:
                        self.errors.append(say("command.bad-file", path=self._path_of(file), error=error))
        if self.command.junit and not self.errors and not self.passed + self.failed:
            self.errors.append(say("command.no-tests"))

        added_lines = {file.path: file.added_lines for file in self.context.change.files}
        on_changed_lines = [item for item in self.diagnostics if item.line in added_lines.get(item.path or "", ())]
        others = [item for item in self.diagnostics if item not in on_changed_lines[:_MAX_PROBLEMS]]
        self.diagnostics = on_changed_lines + others if shows_all_diagnostics else on_changed_lines

    def with_repository_paths(self, text: str) -> str:
        return text.replace(f"{self.top}/", "")

    def _read_junit(self, file: Path) -> None:
        with file.open("rb") as stream:
            results = read_junit(stream)
        self.passed += results.passed
        self.failed += results.failed
        self.skipped += results.skipped
        for failure in results.failures[:_MAX_PROBLEMS]:
            path = join_paths(self.context.project.root, self.with_repository_paths(failure.file or ""))
            problem = CommandProblem(
                name=failure.test[:_MAX_MESSAGE_CHARACTERS],
                message=_masked([self.with_repository_paths(failure.message)])[:_MAX_MESSAGE_CHARACTERS],
                path=path if path in self.context.project.files else None,
                detail=_masked(self.with_repository_paths(failure.detail).splitlines()[-_MAX_DETAIL_LINES:]) or None,
            )
            self.failures.append(problem)

    def _read_coverage(self, file: Path) -> None:
        flag = self.command.flag or self.name
        self.coverage_reports.append(WrittenCoverage(self._path_of(file), flag, file.read_bytes()))

    def _read_sarif(self, file: Path) -> None:
        for found in read_sarif(file.read_bytes(), self.name, self.top / self.context.project.root, self.top):
            message = _masked([found.message])
            self.diagnostics.append(CommandProblem(name=found.code, message=message, path=found.path, line=found.line))

    def _matching(self, pattern: str) -> list[Path]:
        return sorted(file for file in (self.top / self.context.project.root).glob(pattern) if file.is_file())

    def _is_old(self, file: Path) -> bool:
        return self.old_files.get(file) == file.stat().st_mtime_ns

    def _path_of(self, file: Path) -> str:
        return file.relative_to(self.top).as_posix()


def _masked(lines: Sequence[str]) -> str:
    secrets = Secrets.of(LogLine(number, text) for number, text in enumerate(lines, 1))
    return "\n".join(secrets.mask(text)[:_MAX_MESSAGE_CHARACTERS] for text in lines)
