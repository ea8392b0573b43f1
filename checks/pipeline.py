"""Runs the steps in order. `checks run`, the CI jobs and the bot all judge their data in `_judge`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from checks.context import RunContext
from checks.core.observation import Observation
from checks.core.report import Report
from checks.steps import STEP_NAMES
from checks.steps.ci_results import CiResults
from checks.steps.lint.policy import LintKeys
from checks.steps.lint.title import title_from_commits
from checks.steps.local_environment import open_local_environment
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder


def run_locally(context: RunContext) -> Report:
    """Check the change by running its code on this machine, which is a developer's or a CI runner."""
    context = _with_default_title(context)
    report = ReportBuilder.for_context(context)

    def run_step(name: str, step: Step[Any]) -> None:
        _judge(name, step, step.collect(context, local), context, report)

    with open_local_environment(context) as local:
        for name, step in _steps(context):
            if step.may_overlap_tests(context):
                local.deferred_work.append(partial(run_step, name, step))
                continue
            data = step.collect(context, local)
            # If pytest never started, the deferred steps are still waiting, and their findings must come first.
            if STEP_NAMES.index(name) >= STEP_NAMES.index("tests"):
                local.do_deferred_work()
            _judge(name, step, data, context, report)
        local.do_deferred_work()
        report.observations += local.variants.observations
    return report.build()


def run_on_ci_results(context: RunContext, ci: CiResults, bot_observations: Iterable[Observation]) -> Report:
    """Check the change from the reports of its CI jobs, without running any of its code.

    `bot_observations` are those that need facts from GitHub, such as a missing approval.
    """
    report = ReportBuilder.for_context(context)
    for name, step in _steps(context):
        _judge(name, step, step.merge(context, ci), context, report)
    report.observations += bot_observations
    return report.build()


def _steps(context: RunContext) -> Iterator[tuple[str, Step[Any]]]:
    for name in STEP_NAMES:
        if name not in context.options.skip:
            yield name, import_module(f"checks.steps.{name}.step").STEP


def _judge(name: str, step: Step[Any], data: object, context: RunContext, report: ReportBuilder) -> None:
    if data is not None:
        context.results.add(data)
        report.steps.append(name)
        step.judge(context, data, report)


def _with_default_title(context: RunContext) -> RunContext:
    """Take the title from the branch's commits, unless the user gave one."""
    if context.pull_request.title is not None:
        return context
    title = title_from_commits(context.change.commits, LintKeys.of(context.policy).title)
    return replace(context, pull_request=replace(context.pull_request, title=title))
