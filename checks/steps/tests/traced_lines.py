"""Decides how much of the project a run has to measure. Measuring all of it makes the tests about twice as slow."""

import os

from checks.context import RunContext
from checks.core.change import ChangedFile
from checks.python.pytest_config import read_pytest_config
from checks.python.units import changed_units, functions_by_line, hash_units
from checks.selection.history import TestHistory
from checks.selection.plan import selects_at_risk
from checks.selection.suites import SuitePlan
from checks.standalone.paddock_checks_statements import extract_definitions


def needs_whole_project(context: RunContext, plan: SuitePlan) -> bool:
    """Return whether the run must measure project coverage and record the test history, and not only the change."""
    if (
        context.options.all_suites
        or context.policy.coverage.needs_whole_project
        or _project_uses_pytest_cov(context, plan)
    ):
        return True
    if context.options.for_post:
        # A job on the base branch provides the figures and the history that later pull requests use.
        return context.change.last_commit or os.environ.get("GITHUB_EVENT_NAME") == "push"
    if selects_at_risk(context):
        history = TestHistory(context)
        return any(history.is_outdated(choice.name) for choice in plan.selected)
    return False


def lines_to_trace(context: RunContext) -> dict[str, set[int]]:
    """Return the lines that the coverage, proof and mutants steps ask about, for each changed module."""
    python_files = {*context.changed_modules, *context.python_source_files}
    lines_by_path = {}
    for file in context.change.files:
        if file.status != "deleted" and file.path in python_files:
            lines_by_path[file.path] = _changed_statements(context, file) | _edited_functions(context, file)
    return lines_by_path


def _project_uses_pytest_cov(context: RunContext, plan: SuitePlan) -> bool:
    """Return whether plain pytest would report the whole project's coverage, which the user then expects to see."""
    arguments = list(read_pytest_config(context.project.top, context.project.root).addopts)
    for choice in plan.selected:
        arguments += context.policy.suites[choice.name].args
    options = {argument.partition("=")[0] for argument in arguments}
    return "--cov" in options and "--no-cov" not in options


def _changed_statements(context: RunContext, file: ChangedFile) -> set[int]:
    """Return every line of each statement that has an added line."""
    first_lines = context.project.statement_first_lines(file.path)
    changed = {first_lines[line] for line in file.added_lines if line in first_lines}
    return {line for line, first_line in first_lines.items() if first_line in changed}


def _edited_functions(context: RunContext, file: ChangedFile) -> set[int]:
    """Return every line of each function that the change edits, even if it only removes lines from it."""
    parser = context.project.parser
    source = context.project.source(file.path)
    edited = changed_units(hash_units(context.old_source(file), parser), hash_units(source, parser))
    functions = functions_by_line(parser.extract(extract_definitions, source) or [])
    return {line for line, function in functions.items() if function in edited and line > 0}
