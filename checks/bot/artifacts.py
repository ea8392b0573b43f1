"""Finds the reports that the tests' workflow made. GitHub, not a report, says which commit and fork it is about."""

import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice

from checks.bot.github.client import PAGE, absent_is_fine, log
from checks.bot.github.payloads import Artifact, Run
from checks.bot.jobs import Ci, is_workflow
from checks.bot.pull_request_context import PullRequestContext
from checks.core.report import Report
from checks.core.workflow_names import (
    ANALYSIS_ARTIFACT,
    ANALYSIS_JOB,
    REPORT_ARTIFACT_PREFIX,
    REPORT_FILE,
    SUITE_JOB_PREFIX,
    TESTS_WORKFLOW,
)
from checks.git.saved_report import MAX_REPORT_BYTES
from checks.steps.ci_results import Baseline, WaitingReason

_MOST_ARTIFACTS = 256  # a matrix has no more jobs
_MOST_ANCESTORS = 1000
_MOST_BASES_TRIED = 3


def head_reports(pr: PullRequestContext, ci: Ci) -> tuple[list[Report], WaitingReason | None]:
    """The reports of the head's latest run, and why more may come."""
    head = pr.pull.head
    runs = [
        run
        for run in ci.runs
        if is_workflow(run, TESTS_WORKFLOW) and run.event == "pull_request" and run.head_branch == head.ref
        if not head.repo or (run.head_repository and run.head_repository.id == head.repo.id)
    ]
    if not runs:
        return [], "conflicts" if pr.pull.mergeable is False else "no-run"
    run = runs[-1]
    states = {job.name: job.state for job in ci.jobs if job.run_id == run.id}
    reports = [
        report
        for job, report in _reports(pr, run)
        # An artifact outlives its attempt, so it counts only where the job as it now stands bears it out.
        if states.get(job) == "passed" or (states.get(job) == "failed" and report.verdict != "pass")
    ]
    return reports, "awaits-approval" if run.awaits_approval else "running" if run.status != "completed" else None


def baseline(pr: PullRequestContext) -> Baseline | None:
    """From the run on a push of the merge base, or of its nearest ancestor that has one."""
    if not pr.merge_base:
        return None
    for run in islice(_pushes(pr, pr.merge_base), _MOST_BASES_TRIED):
        if reports := [report for _, report in _reports(pr, run) if report.lines and report.suites[0].device]:
            changed = pr.mirror.head.list_paths("diff-tree", "-r", "--name-only", run.head_sha, pr.pull.head.sha)
            return Baseline(run.head_sha, reports, frozenset(changed))
    return None


def _pushes(pr: PullRequestContext, commit: str) -> Iterator[Run]:
    def finished(**parameters: str) -> list[Run]:
        path = f"actions/workflows/{TESTS_WORKFLOW}/runs"
        runs: list[Run] = []
        with absent_is_fine():
            runs += islice(pr.api.pages(Run, path, "workflow_runs", event="push", **parameters), PAGE)
        return [run for run in runs if run.conclusion in ("success", "failure")]

    yield from finished(head_sha=commit)[:1]
    recent = {run.head_sha: run for run in reversed(finished())}
    ancestors = pr.mirror.head.run("rev-list", f"--max-count={_MOST_ANCESTORS}", commit).decode().split()[1:]
    yield from (recent[ancestor] for ancestor in ancestors if ancestor in recent)


def _reports(pr: PullRequestContext, run: Run) -> Iterator[tuple[str, Report]]:
    """Yields each report of a run, with the name of the job that made it."""
    listed = sorted(pr.api.pages(Artifact, f"actions/runs/{run.id}/artifacts", "artifacts"), key=lambda a: a.id)
    ours = {
        each.name.removeprefix(REPORT_ARTIFACT_PREFIX): each
        for each in listed
        if each.name.startswith(REPORT_ARTIFACT_PREFIX)
    }
    for name, artifact in sorted(ours.items())[:_MOST_ARTIFACTS]:
        report = pr.session.kept(("artifact", artifact.id), partial(_download, pr, artifact))
        if report and is_of(report, run.head_sha) and [suite.name for suite in report.suites] == [name]:
            yield SUITE_JOB_PREFIX + name, report
    if analyses := [each for each in listed if each.name == ANALYSIS_ARTIFACT]:
        report = pr.session.kept(("artifact", analyses[-1].id), partial(_download, pr, analyses[-1]))
        if report and is_of(report, run.head_sha) and not (report.suites or report.lines):
            yield ANALYSIS_JOB, report


def is_of(report: Report, commit: str) -> bool:
    return report.change is not None and report.change.head == commit


def _download(pr: PullRequestContext, artifact: Artifact) -> Report | None:
    """Nothing is unpacked to disk, and no more is inflated than a report may hold."""
    if artifact.expired or artifact.size_in_bytes > MAX_REPORT_BYTES:
        return None
    with pr.api.download(f"actions/artifacts/{artifact.id}/zip", MAX_REPORT_BYTES) as file:
        if file is None:
            return None
        try:
            with zipfile.ZipFile(file) as archive, archive.open(REPORT_FILE) as member:
                return Report.model_validate_json(member.read(MAX_REPORT_BYTES))
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, RuntimeError, EOFError, OSError):
            log.warning("The artifact %s holds no report.", artifact.id)
            return None
