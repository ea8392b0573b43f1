"""Starts ruff, ty or a tool from the policy on one version of the project, and reads its diagnostics.

Each `run_` method takes `top`, the folder that holds that version: the working tree, or a scratch copy of it.
"""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from checks.context import RunContext
from checks.core.messages import Message
from checks.core.paths import relative_path
from checks.core.temporary import temporary_folder
from checks.python.interpreter import Interpreter
from checks.runner.process import process_tree
from checks.steps.analyse.diagnostic import RUFF, TY, Diagnostic
from checks.steps.analyse.policy import AnalyseKeys
from checks.steps.analyse.sarif import read_sarif
from checks.steps.analyse.tool_settings import read_tool_settings, selects_ruff_rules
from checks.steps.analyse.type_errors import is_runtime_error

_TIMEOUT_SECONDS = 300
_MAX_FILE_ARGUMENTS = 500  # with more files than this, a tool is given the whole project
_MAX_ERROR_LENGTH = 300
_COMMON_OPTIONS = ("--output-format=sarif", "--force-exclude", "--exit-zero")
# These rules apply if the project selects none. They find mistakes and leave style alone. ruff's own default is not
# used, because it varies with ruff's version.
_DEFAULT_RUFF_RULES = (
    "--target-version=py314",
    "--select=F,PLE,B006,B012",
    "--ignore=F403,F405,F541,F722",
    "--extend-per-file-ignores=__init__.py:F401",
    "--extend-per-file-ignores=*.pyi:F",
)


class ToolFailed(Exception):
    """A tool could not be started, timed out, or wrote no SARIF."""

    def __init__(self, reason: str | Message) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class ToolCommands:
    context: RunContext
    interpreter: Interpreter
    """The project's Python. ty resolves imports with it, and the policy's tools run in its environment."""

    def run_ruff(self, top: Path, paths: Sequence[str]) -> list[Diagnostic]:
        """Run ruff with the project's settings if it has any, and otherwise with the default rules."""
        command = [*_bundled_tool(RUFF), "check", *_COMMON_OPTIONS, "--no-cache", "--no-fix", "--no-fix-only"]
        command += self._file_arguments(paths)
        settings = read_tool_settings(self.context.project, RUFF)
        if settings:
            has_own_rules = any(selects_ruff_rules(table) for table in settings)
            rule_options = () if has_own_rules else _DEFAULT_RUFF_RULES
            with suppress(ToolFailed):  # the settings may be for another version of ruff, so try again without them
                return self._run(RUFF, [*command, *rule_options], top)
        return self._run(RUFF, [*command, "--isolated", *_DEFAULT_RUFF_RULES], top)

    def run_ty(self, top: Path, paths: Sequence[str]) -> list[Diagnostic]:
        """Run ty on `paths`, or on the whole project if there are none.

        Unless the project has configured ty, only the diagnostics that predict an exception are returned.
        """
        project = self.context.project
        command = [*_bundled_tool(TY), "check", *_COMMON_OPTIONS, "--no-progress", f"--python={self.interpreter.path}"]
        command += self._file_arguments(paths)
        command += [f"--extra-search-path={top / root}" for root in project.source_roots if (top / root).is_dir()]
        diagnostics = self._run(TY, command, top)
        if read_tool_settings(project, TY):
            return diagnostics

        # Tests make wrong calls on purpose. In a test, only an existing line that the change breaks is reported.
        added_test_lines = {}
        if top == project.top:
            for file in self.context.change.files:
                if project.is_test(file.path):
                    added_test_lines[file.path] = file.added_lines
        errors = [diagnostic for diagnostic in diagnostics if is_runtime_error(diagnostic)]
        return [error for error in errors if error.line not in added_test_lines.get(error.path, ())]

    def run_policy_tool(self, name: str, top: Path, paths: Sequence[str]) -> list[Diagnostic]:
        """Run the command that the policy's `[analyse.tools]` table gives for `name`."""
        command = []
        for argument in AnalyseKeys.of(self.context.policy).analyse.tools[name]:
            if argument == "{files}":
                command += self._file_arguments(paths)
            else:
                command.append(argument)
        interpreter = replace(self.interpreter, project=replace(self.context.project, top=top))
        return self._run(name, command, top, interpreter.environment())

    def _file_arguments(self, paths: Sequence[str]) -> list[str]:
        if len(paths) > _MAX_FILE_ARGUMENTS:
            return ["."]
        # The leading `./` keeps a file whose name starts with a dash from being read as an option.
        return [f"./{relative_path(path, self.context.project.root)}" for path in paths]

    def _run(
        self, tool: str, arguments: Sequence[str], top: Path, env: Mapping[str, str] = os.environ
    ) -> list[Diagnostic]:
        """Run a command, and read SARIF from the file that replaces `{output}`, or else from standard output."""
        working_folder = top / self.context.project.root
        with temporary_folder() as temporary:
            output_file = temporary / "output.sarif"
            stdout_file = temporary / "stdout"
            stderr_file = temporary / "stderr"
            command = [argument.replace("{output}", str(output_file)) for argument in arguments]
            try:
                with process_tree(command, working_folder, env, stderr_file, stdout_file) as process:
                    process.wait(_TIMEOUT_SECONDS)
                sarif_file = output_file if output_file.exists() else stdout_file
                return read_sarif(sarif_file.read_bytes(), tool, working_folder, top)
            except OSError as error:
                raise ToolFailed(f"{command[0]}: {error.strerror}") from None
            except subprocess.TimeoutExpired:
                raise ToolFailed(Message("obstacle.slow", seconds=_TIMEOUT_SECONDS)) from None
            except ValueError:
                last_line = stderr_file.read_text(errors="replace").strip().rpartition("\n")[2]
                raise ToolFailed(last_line[:_MAX_ERROR_LENGTH] or Message("obstacle.no-sarif")) from None


def _bundled_tool(name: str) -> list[str]:
    """Return the command for a tool installed with `checks`. `-P` keeps a project file from shadowing the tool."""
    return [sys.executable, "-P", "-m", name]
