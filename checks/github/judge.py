"""The trusted verdict on a pull request. It runs none of its code."""

from collections.abc import Mapping, Sequence
from functools import partial

from checks.github.artifacts import baseline, head_reports
from checks.github.client import Refused, Unavailable
from checks.github.commands import suite_named
from checks.github.gates import review_gates
from checks.github.jobs import Ci
from checks.github.visit import Visit
from checks.model.conventions import TESTS_WORKFLOW, WORKFLOWS
from checks.model.errors import CannotCheck
from checks.model.finding import Observation
from checks.model.memory import Memory
from checks.model.report import Report
from checks.steps.analyse import analyse
from checks.steps.assist import assist
from checks.steps.draft import Draft
from checks.steps.evidence import retold, told_by_tools
from checks.steps.handover import Handed, take_over
from checks.steps.lint import lint


def judge(visit: Visit, ci: Ci, memory: Memory, skips: Mapping[str, str], given: Sequence[Report] | None) -> Report:
    """`given` are reports from the caller, in place of the workflow's artifacts."""
    settings = visit.settings
    if visit.fault:
        return stopped(visit, visit.fault)
    try:
        draft = Draft(settings, visit.work, visit.pull.text)
        lint(draft, offer_description=False)
        draft.observations += review_gates(visit, draft.pr)
        reports: Sequence[Report] = ()
        if given is not None or (settings.top / WORKFLOWS / TESTS_WORKFLOW).is_file():
            reports, pending = head_reports(visit, ci) if given is None else (given, None)
            names = {*settings.policy.suites, *(suite.name for report in reports for suite in report.suites)}
            waived = {name: user for name in names for job, user in skips.items() if suite_named(job) == name.lower()}
            take_over(draft, visit.work, Handed(reports, pending, waived, partial(baseline, visit)))
        analyse(draft, visit.work, told_by_tools(visit.work, reports))
        _assist(visit, draft, memory)
        return draft.report()
    except (Unavailable, Refused):
        raise
    except CannotCheck as error:
        return stopped(visit, error)


def _assist(visit: Visit, draft: Draft, memory: Memory) -> None:
    """A model is asked once for each commit: its answer costs, and would differ each time."""
    if not visit.settings.policy.assist:
        return
    if memory.assisted:
        draft.steps.append("assist")
        draft.assist = memory.assisted.assist
        draft.observations += [retold(visit.work, finding) for finding in memory.assisted.findings]
    else:
        assist(draft, visit.work)


def stopped(visit: Visit, error: CannotCheck) -> Report:
    """What cannot be checked must not stay green from the commit before, nor wait for ever."""
    cause = error.cause
    for top in (visit.settings.top, visit.mirror.head.top):
        cause = cause.replace(f"{top}/", "").replace(str(top), ".")
    draft = Draft(visit.settings, None, visit.pull.text)
    draft.observations.append(Observation("run-stopped", {"cause": cause, "remedy": error.remedy}))
    return draft.report()
