"""The `tests` and `coverage` steps of a trusted job, which runs nothing and is handed the reports of jobs that did.

Whoever wrote the change controls those reports. They are believed about what passed and which lines ran. The plan,
the levels, the threshold, the diff and every command shown are worked out again here, under our own policy.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from checks.model.coverage import merge
from checks.model.finding import Observation
from checks.model.languages import PYTHON
from checks.model.paths import within
from checks.model.reach import file_of
from checks.model.report import LeftOut, Report, SuiteResult
from checks.rules.suites import collection_fix, is_quarantined, review_hardware
from checks.steps.coverage import Figures, measure
from checks.steps.draft import Draft
from checks.steps.evidence import retold, take_evidence
from checks.steps.measure import Measured, from_lines
from checks.steps.plan import Placed, Selection, choose, planned
from checks.steps.work import Work
from checks.testing.interpreter import Interpreter
from checks.testing.runner import Invocation

_FAILURES = (
    *("tests-failed", "tests-flaky", "tests-collection", "tests-timeout", "tests-crash", "tests-none"),
    "tests-foreign",
)
_REMARKS = ("tests-skipped", "tests-tolerated", "tests-untraced", "tests-stale-build", "run-no-sandbox")
_MOST_FINDINGS = 100  # of one report
Waiting = Literal["running", "no-run", "conflicts", "awaits-approval"]


@dataclass(frozen=True)
class Baseline:
    """The reports of every suite on a commit of the base branch."""

    commit: str
    reports: Sequence[Report]
    changed: Collection[str]  # the paths that differ between it and the head


@dataclass(frozen=True)
class Handed:
    reports: Sequence[Report]
    pending: Waiting | None = None  # why more may come
    waived: Mapping[str, str] = field(default_factory=dict)  # suites that a maintainer skipped, and who
    baseline: Callable[[], Baseline | None] = lambda: None


def take_over(draft: Draft, work: Work, handed: Handed) -> None:
    say = work.settings.say
    due = {choice.name: planned(work, Placed(choice, None)) for choice in choose(draft, work, Selection())}
    reports = [report for report in handed.reports if not any(suite.name in handed.waived for suite in report.suites)]
    reports = [_under_our_policy(work, report) for report in reports]
    told = {suite.name: suite for report in reports for suite in report.suites}
    draft.steps.append("tests")
    draft.left_out = [suite for suite in draft.left_out if suite.name not in told]
    for name in dict.fromkeys([*due, *told]):
        if name in handed.waived:
            draft.left_out.append(LeftOut(name=name, reason=say("reason.waived", user=handed.waived[name])))
        elif name not in told and _is_yet_to_come(work, name):
            draft.left_out.append(LeftOut(name=name, reason=say("reason.not-yet")))
        elif name not in told and handed.pending:
            why = [due[name].reason, *([] if handed.pending == "running" else [say(f"reason.{handed.pending}")])]
            draft.suites.append(due[name].model_copy(update={"reason": say("list.clauses").join(why)}))
        elif name in due and (flaw := _flaw(work, due[name], told.get(name))):
            draft.suites.append(due[name].model_copy(update={"status": "skipped"}))
            draft.observations.append(flaw)
        else:
            draft.suites.append(_believed(work, told[name], due[name].reason if name in due else say("reason.added")))
    draft.observations += [seen for report in reports for seen in _observations(work, report)]
    draft.observations += review_hardware(draft.suites, say)
    if not due and _tools_may_apply(work) and not any("analyse" in report.steps for report in reports):
        draft.observations.append(Observation("code-pending" if handed.pending else "code-missing"))
    if all(suite.status != "planned" for suite in draft.suites):
        ended = all(suite.status in ("passed", "failed") for suite in draft.suites)
        finished = ended and not due.keys() & handed.waived
        _cover(draft, work, reports, handed.baseline(), finished)
        take_evidence(draft, work, reports, finished)


def _tools_may_apply(work: Work) -> bool:
    """Whether a laptop would run an analysis tool on the change. Where no suite is due, a job of its own does that."""
    policy = work.settings.policy.analyse
    python_changed = any(path.endswith((".py", ".pyi")) for path in work.change.paths)
    return bool(policy.tools) or (python_changed and (policy.ruff or policy.types))


def _under_our_policy(work: Work, report: Report) -> Report:
    """Counts as failed the tests that only the change's own policy tolerates."""
    policy, suites = work.settings.policy, []
    for suite in report.suites:
        tolerated, failed = [], list(suite.failed)
        for test in suite.tolerated:
            on_base = policy.tolerate_base_failures and test in suite.failed_on_base
            if on_base or is_quarantined(test, policy, work.project.root):
                tolerated.append(test)
            else:
                failed.append(test)
        suites.append(suite.model_copy(update={"tolerated": tolerated, "failed": failed}))
    findings = report.findings
    if not any(suite.tolerated for suite in suites):
        findings = [finding for finding in findings if finding.rule != "tests-tolerated"]
    return report.model_copy(update={"suites": suites, "findings": findings})


def _is_yet_to_come(work: Work, suite: str) -> bool:
    """Whether the base gained the suite after the branch began: it has no files, and the change took none away."""
    places = [target.partition("::")[0] for target in work.project.suite_targets[suite]]
    gone = [path for path in work.change.paths if path not in work.project.files]
    wild = any("*" in place or "?" in place for place in places)
    taken = any(wild or within(path, place) for path in gone for place in places)
    return bool(places) and not work.project.suite_files[suite] and not taken


def _flaw(work: Work, due: SuiteResult, told: SuiteResult | None) -> Observation | None:
    """Why a result is not that of the suite which our policy asks for. A failure is believed in any case."""
    policy, facts = work.settings.policy, {"suite": due.name}
    if told is None or told.status == "planned":
        return Observation("tests-missing", facts)
    if told.status != "passed":
        return None
    if lacking := sorted({*map(file_of, due.tests)} - {*map(file_of, told.tests), *told.excused}):
        return Observation("tests-missing", {**facts, "tests": work.settings.say.some(lacking)}, "narrowed")
    if policy.select == "suites" and not told.whole:
        return Observation("tests-missing", facts, "at-risk")
    hardware = policy.suites[due.name].hardware
    if hardware and told.device != hardware.label and (hardware.required or policy.device(hardware.label).runners):
        return Observation("tests-missing", {**facts, "label": hardware.label.upper()}, "device")
    return None


def _believed(work: Work, told: SuiteResult, reason: str) -> SuiteResult:
    """A reader may paste the command to rerun into a shell, so it is never the one that was handed over."""
    suite, rerun = work.settings.policy.suites.get(told.name), None
    if suite and told.failed:
        python = Interpreter(Path("python"), work.project)
        rerun = Invocation(python, told.name, suite, suite.env).rerun_command(told.failed)
    status = "failed" if told.failed and told.status != "error" else told.status
    return told.model_copy(update={"reason": reason, "rerun": rerun, "status": status})


def _observations(work: Work, report: Report) -> Iterator[Observation]:
    found = [finding for finding in report.findings if finding.rule in (*_FAILURES, *_REMARKS)][:_MOST_FINDINGS]
    bad = [suite for suite in report.suites if suite.failed or suite.status in ("failed", "error")]
    name = next((suite.name for suite in (*bad, *report.suites)), "")
    for finding in found:
        observation = retold(work, finding, suite=name)
        if finding.rule == "tests-collection":
            observation = replace(observation, fix=collection_fix(finding.message))
        yield observation
    if not any(finding.rule in _FAILURES for finding in found):  # the change's own policy may have turned them off
        yield from (Observation("tests-failed", {"suite": suite.name}, "suite") for suite in bad)


def _cover(draft: Draft, work: Work, reports: Sequence[Report], baseline: Baseline | None, finished: bool) -> None:
    """What did not run here is carried forward from the base, for the files that are the same there."""
    ran = [report.lines for report in reports if report.lines]
    flags = fresh = from_lines(ran, work.project.files.__contains__)
    covered = {(suite.name, suite.flag) for suite in draft.suites if suite.whole and suite.flag}
    base, carried = None, []
    if baseline:
        base_flags = from_lines([report.lines for report in baseline.reports if report.lines])
        base = Figures.of_run(baseline.commit, base_flags, work.project)
        old = [r for r in baseline.reports if any((suite.name, suite.flag) not in covered for suite in r.suites)]
        carried = sorted({suite.name for report in old for suite in report.suites})
        kept = from_lines([r.lines for r in old if r.lines], lambda path: path not in baseline.changed)
        flags = {flag: merge(each.get(flag, {}).items() for each in (fresh, kept)) for flag in sorted(fresh | kept)}
    whole = finished and {name for name, _ in covered}.union(carried) >= work.settings.policy.suites.keys()
    # A suite that ran and handed over no lines has covered nothing: that must not pass for nothing to measure.
    languages = frozenset([PYTHON] if any(suite.status != "skipped" for suite in draft.suites) else [])
    omitted = frozenset(path for lines in ran for path in lines.omitted)
    measure(draft, work, Measured(flags, languages, omitted), base, whole, finished)
    if coverage := draft.coverage:
        rows = [
            flag.model_copy(update={"carried": True, "project": base.flags[flag.name]})
            if base and flag.name not in fresh
            else flag
            for flag in coverage.flags
        ]
        draft.coverage = coverage.model_copy(update={"flags": rows, "carried_suites": carried})
