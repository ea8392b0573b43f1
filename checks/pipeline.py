"""Runs the steps in order. `checks run`, the CI jobs and the bot all go through `_run_steps`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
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
    with open_local_environment(context) as local:
        report = _run_steps(context, lambda step: step.collect(context, local))
        report.observations += local.variants.observations
    return report.build()


def run_on_ci_results(context: RunContext, ci: CiResults, bot_observations: Iterable[Observation]) -> Report:
    """Check the change from the reports of its CI jobs, without running any of its code.

    `bot_observations` are those that need facts from GitHub, such as a missing approval.
    """
    report = _run_steps(context, lambda step: step.merge(context, ci))
    report.observations += bot_observations
    return report.build()


def _run_steps(context: RunContext, get_data: Callable[[Step[Any]], object]) -> ReportBuilder:
    report = ReportBuilder.for_context(context)
    for name in STEP_NAMES:
        if name in context.options.skip:
            continue
        step: Step[Any] = import_module(f"checks.steps.{name}.step").STEP
        data = get_data(step)
        if data is None:
            continue
        context.results.add(data)
        report.steps.append(name)
        step.judge(context, data, report)
    return report


def _with_default_title(context: RunContext) -> RunContext:
    """Take the title from the branch's commits, unless the user gave one."""
    if context.pull_request.title is not None:
        return context
    title = title_from_commits(context.change.commits, LintKeys.of(context.policy).title)
    return replace(context, pull_request=replace(context.pull_request, title=title))
