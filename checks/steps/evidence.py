"""What a trusted job makes of the proof, the mutants and the tools' findings in the reports that it is handed."""

from collections.abc import Iterator, Sequence

from checks.model.finding import Observation
from checks.model.report import Finding, Mutants, Report, Undoing
from checks.steps.draft import Draft
from checks.steps.mutants import MOST_SURVIVORS
from checks.steps.proof import judge_proof, strongest_first
from checks.steps.work import Work

_BY_TOOLS = ("code-undefined", "code-lint", "code-type", "code-silenced")
_MOST_BY_TOOLS = 50


def retold(work: Work, finding: Finding, **facts: object) -> Observation:
    path = finding.path if finding.path in work.project.files else None
    line = finding.line if path and 0 < (finding.line or 0) < 1 << 31 else None
    may_block = finding.rule != "code-undefined" or finding.level == "error"
    return Observation(
        finding.rule, facts, path=path, line=line, detail=finding.detail, may_block=may_block, message=finding.message
    )


def told_by_tools(work: Work, reports: Sequence[Report]) -> Iterator[Observation]:
    found = dict.fromkeys(finding for report in reports for finding in report.findings if finding.rule in _BY_TOOLS)
    return (retold(work, finding) for finding in list(found)[:_MOST_BY_TOOLS])


def take_evidence(draft: Draft, work: Work, reports: Sequence[Report], finished: bool) -> None:
    """Each job ran one suite, so a change goes unnoticed only if it did in all of them."""
    if all("proof" in report.steps for report in reports):
        draft.steps.append("proof")
        draft.proof = strongest_first([each for report in reports for each in report.proof])
        parts = sorted((report.undoing for report in reports if report.undoing), key=lambda part: -part.tests)
        if finished and not any(each.evidence for each in draft.proof):
            obstacle = next(filter(None, (part.obstacle for part in parts)), None)
            totals = {"tests": sum(part.tests for part in parts), "obstacle": obstacle}
            totals["covered"] = any(part.covered for part in parts)
            draft.undoing = (parts[0] if parts else Undoing()).model_copy(update=totals)
        judge_proof(draft, work)
    if tried := [report.mutants for report in reports if report.mutants]:
        draft.steps.append("mutants")
        found = {(f.path, f.line): f for report in reports for f in report.findings if f.rule == "mutant-survived"}
        survivors = [each for each in found.values() if finished and all(_spares(report, each) for report in reports)]
        draft.observations += [retold(work, finding) for finding in survivors[:MOST_SURVIVORS]]
        caught, untried = max(each.caught for each in tried), max(each.untried for each in tried)
        draft.mutants = Mutants(caught=caught, survived=len(survivors), untried=untried)


def _spares(report: Report, mutant: Finding) -> bool:
    """Whether the mutant survived this report's tests too, or they did not run its line."""
    flags = report.lines.flags.values() if report.lines else ()
    ran = any(mutant.line in files[mutant.path].ran for files in flags if mutant.path in files)
    return not ran or any((f.rule, f.path, f.line) == (mutant.rule, mutant.path, mutant.line) for f in report.findings)
