"""Decides which suites run, from the command line, the policy and the change."""

from dataclasses import replace

from checks.context import RunContext
from checks.core.errors import CannotCheck, suggest_choice
from checks.core.messages import Message
from checks.selection.history import TestHistory
from checks.selection.suites import SuitePlan, SuiteSelector, plan_by_name


def plan_suites(context: RunContext) -> SuitePlan:
    """Return the suites that the user asked for, or by default every suite that the change can affect."""
    policy = context.policy
    options = context.options
    for name in options.suite_names:
        if name not in policy.suites:
            raise CannotCheck(f"The policy has no suite named `{name}`.", suggest_choice(name, policy.suites))

    at_risk = selects_at_risk(context)
    if not options.all_suites and not options.suite_names:
        return _plan_for_change(context, at_risk)

    reason = Message("reason.all" if options.all_suites else "reason.asked")
    plan = plan_by_name(options.suite_names or list(policy.suites), policy, reason)
    if not at_risk:
        return plan
    narrowed = {choice.name: choice for choice in _plan_for_change(context, at_risk).selected}
    return replace(plan, selected=[narrowed.get(choice.name, choice) for choice in plan.selected])


def selects_at_risk(context: RunContext) -> bool:
    """Return whether the command line, or else the policy, asks to run only the tests that the change puts at risk."""
    if context.options.at_risk is not None:
        return context.options.at_risk
    return context.policy.select == "at-risk" and not context.options.all_suites


def _plan_for_change(context: RunContext, at_risk: bool) -> SuitePlan:
    selector = SuiteSelector(
        changed_paths=context.changed_paths,
        adds_or_deletes_files=any(file.status != "modified" for file in context.change.files),
        project=context.project,
        graph=context.import_graph,
        policy=context.policy,
    )
    if at_risk:
        return TestHistory(context).narrow(selector.files_at_risk())
    return selector.whole_suites()
