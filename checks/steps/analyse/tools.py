"""Runs each external analysis tool on the head and on the base, and reports what the change introduced."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from checks.context import RunContext
from checks.core.observation import Observation
from checks.core.paths import is_within
from checks.git.scratch_copy import ScratchCopy
from checks.python.interpreter import Interpreter
from checks.steps.analyse.diagnostic import RUFF, TY, Diagnostic
from checks.steps.analyse.new_diagnostics import find_new_diagnostics, report_diagnostics
from checks.steps.analyse.policy import AnalyseKeys
from checks.steps.analyse.tool_commands import ToolCommands, ToolFailed
from checks.steps.analyse.type_errors import without_stub_errors

PYTHON_SUFFIXES = (".py", ".pyi")


@dataclass(frozen=True)
class _Tool:
    name: str
    run: Callable[[Path, Sequence[str]], list[Diagnostic]]
    """Runs the tool on the version of the project in a folder, for the given files."""
    head_paths: Sequence[str]
    """The files to analyse on the head. If there are none, the whole project is analysed."""
    is_from_policy: bool = False
    """A tool from the policy may read files of any type, and may write files, so it always runs in a copy."""


def run_tools(context: RunContext, interpreter: Interpreter, scratch: ScratchCopy) -> Iterator[Observation]:
    """Yield an observation for each new diagnostic, and for each tool that failed."""
    diagnostics: list[Diagnostic] = []
    for tool in _applicable_tools(context, interpreter):
        try:
            new = _new_diagnostics_of(tool, context, scratch)
        except ToolFailed as failure:
            yield Observation("code-unanalysed", {"tool": tool.name, "error": failure.reason}, "tool")
            continue
        if tool.name == TY:
            # On a line that ruff has reported, ty usually describes the same mistake.
            reported_lines = {(found.path, found.line) for found in diagnostics}
            new = [found for found in new if (found.path, found.line) not in reported_lines]
        diagnostics += new
    yield from report_diagnostics(diagnostics, context.project.is_test)


def _applicable_tools(context: RunContext, interpreter: Interpreter) -> Iterator[_Tool]:
    policy = AnalyseKeys.of(context.policy).analyse
    commands = ToolCommands(context, interpreter)
    existing_paths = []
    for file in context.change.files:
        if file.status != "deleted" and is_within(file.path, context.project.root):
            existing_paths.append(file.path)
    python_paths = [path for path in existing_paths if path.endswith(PYTHON_SUFFIXES)]

    if policy.ruff and python_paths:
        yield _Tool(RUFF, commands.run_ruff, python_paths)
    # ty checks the whole project, because editing or deleting one module can break a module that did not change.
    if policy.types and any(path.endswith(PYTHON_SUFFIXES) for path in context.change.paths):
        yield _Tool(TY, commands.run_ty, head_paths=())
    if existing_paths:
        for name in policy.tools:
            yield _Tool(name, partial(commands.run_policy_tool, name), existing_paths, is_from_policy=True)


def _new_diagnostics_of(tool: _Tool, context: RunContext, scratch: ScratchCopy) -> list[Diagnostic]:
    project = context.project
    head_top = scratch.reset({}) if tool.is_from_policy else project.top
    head = [found for found in tool.run(head_top, tool.head_paths) if found.path in project.files]
    if not head:
        return []
    base = _diagnostics_on_base(tool, {found.path for found in head}, context, scratch)
    head = without_stub_errors(head, base, is_in_project=lambda name: bool(context.repository.files_containing(name)))
    return find_new_diagnostics(head, base, context.change)


def _diagnostics_on_base(
    tool: _Tool, paths_with_diagnostics: set[str], context: RunContext, scratch: ScratchCopy
) -> list[Diagnostic]:
    """Run a tool on the base versions of the changed files, and of the files that have diagnostics on the head."""

    def is_input(path: str) -> bool:
        return tool.is_from_policy or path.endswith(PYTHON_SUFFIXES)

    # For ruff and ty, only Python files are reverted. The base is thus checked with the head's settings, and a change
    # that turns on a new rule is not blamed for the old code that breaks it.
    reverted_files = [file for file in context.change.files if is_input(file.path)]
    base_top = scratch.reset(scratch.base_contents(reverted_files))

    changed_paths = {path for path in context.change.paths if is_input(path)}
    paths = []
    for path in sorted(paths_with_diagnostics | changed_paths):
        if (base_top / path).is_file() and is_within(path, context.project.root):
            paths.append(path)
    return tool.run(base_top, paths) if paths else []
