"""Finds the reports that the tests' workflow made. GitHub, not a report, says which commit and fork it is about."""

import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice

from checks.github.client import PAGE, absent_is_fine, log
from checks.github.jobs import Ci, is_workflow
from checks.github.payloads import Artifact, Run
from checks.github.visit import Visit
from checks.model.conventions import ANALYSIS_ARTIFACT, ANALYSIS_JOB, ARTIFACT, REPORT_FILE, SUITE_JOB, TESTS_WORKFLOW
from checks.model.report import Report
from checks.sources.saved_report import MAX_REPORT_BYTES
from checks.steps.handover import Baseline, Waiting

_MOST_ARTIFACTS = 256  # a matrix has no more jobs
_MOST_ANCESTORS = 1000
_MOST_BASES_TRIED = 3


def head_reports(visit: Visit, ci: Ci) -> tuple[list[Report], Waiting | None]:
    """The reports of the head's latest run, and why more may come."""
    head = visit.pull.head
    runs = [
        run
        for run in ci.runs
        if is_workflow(run, TESTS_WORKFLOW) and run.event == "pull_request" and run.head_branch == head.ref
        if not head.repo or (run.head_repository and run.head_repository.id == head.repo.id)
    ]
    if not runs:
        return [], "conflicts" if visit.pull.mergeable is False else "no-run"
    run = runs[-1]
    states = {job.name: job.state for job in ci.jobs if job.run_id == run.id}
    reports = [
        report
        for job, report in _reports(visit, run)
        # An artifact outlives its attempt, so it counts only where the job as it now stands bears it out.
        if states.get(job) == "passed" or (states.get(job) == "failed" and report.verdict != "pass")
    ]
    return reports, "awaits-approval" if run.awaits_approval else "running" if run.status != "completed" else None


def baseline(visit: Visit) -> Baseline | None:
    """From the run on a push of the merge base, or of its nearest ancestor that has one."""
    if not visit.merge_base:
        return None
    for run in islice(_pushes(visit, visit.merge_base), _MOST_BASES_TRIED):
        if reports := [report for _, report in _reports(visit, run) if report.lines and report.suites[0].device]:
            changed = visit.mirror.head.names("diff-tree", "-r", "--name-only", run.head_sha, visit.pull.head.sha)
            return Baseline(run.head_sha, reports, frozenset(changed))
    return None


def _pushes(visit: Visit, commit: str) -> Iterator[Run]:
    def finished(**parameters: str) -> list[Run]:
        path = f"actions/workflows/{TESTS_WORKFLOW}/runs"
        runs: list[Run] = []
        with absent_is_fine():
            runs += islice(visit.api.pages(Run, path, "workflow_runs", event="push", **parameters), PAGE)
        return [run for run in runs if run.conclusion in ("success", "failure")]

    yield from finished(head_sha=commit)[:1]
    recent = {run.head_sha: run for run in reversed(finished())}
    ancestors = visit.mirror.head.run("rev-list", f"--max-count={_MOST_ANCESTORS}", commit).decode().split()[1:]
    yield from (recent[ancestor] for ancestor in ancestors if ancestor in recent)


def _reports(visit: Visit, run: Run) -> Iterator[tuple[str, Report]]:
    """Yields each report of a run, with the name of the job that made it."""
    listed = sorted(visit.api.pages(Artifact, f"actions/runs/{run.id}/artifacts", "artifacts"), key=lambda a: a.id)
    ours = {each.name.removeprefix(ARTIFACT): each for each in listed if each.name.startswith(ARTIFACT)}
    for name, artifact in sorted(ours.items())[:_MOST_ARTIFACTS]:
        report = visit.site.kept(("artifact", artifact.id), partial(_download, visit, artifact))
        if report and is_of(report, run.head_sha) and [suite.name for suite in report.suites] == [name]:
            yield SUITE_JOB + name, report
    if analyses := [each for each in listed if each.name == ANALYSIS_ARTIFACT]:
        report = visit.site.kept(("artifact", analyses[-1].id), partial(_download, visit, analyses[-1]))
        if report and is_of(report, run.head_sha) and not (report.suites or report.lines):
            yield ANALYSIS_JOB, report


def is_of(report: Report, commit: str) -> bool:
    return report.change is not None and report.change.head == commit


def _download(visit: Visit, artifact: Artifact) -> Report | None:
    """Nothing is unpacked to disk, and no more is inflated than a report may hold."""
    if artifact.expired or artifact.size_in_bytes > MAX_REPORT_BYTES:
        return None
    with visit.api.download(f"actions/artifacts/{artifact.id}/zip", MAX_REPORT_BYTES) as file:
        if file is None:
            return None
        try:
            with zipfile.ZipFile(file) as archive, archive.open(REPORT_FILE) as member:
                return Report.model_validate_json(member.read(MAX_REPORT_BYTES))
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, RuntimeError, EOFError, OSError):
            log.warning("The artifact %s holds no report.", artifact.id)
            return None
