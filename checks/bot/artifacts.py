"""Downloads the reports that the jobs of the tests workflow uploaded as artifacts.

A pull request controls those jobs, so a report is not trusted to say which commit or fork it is about. The workflow
run is chosen by what GitHub says about it.
"""

import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice

from checks.bot.ci.jobs import CommitChecks
from checks.bot.commit_context import CommitContext
from checks.bot.github.client import PAGE_SIZE, GitHubApi, log
from checks.bot.github.errors import ignore_not_found
from checks.bot.github.payloads import Artifact, PullRequestHead, WorkflowRun
from checks.bot.pull_request_context import PullRequestContext
from checks.core.change import Change
from checks.core.report import Report
from checks.core.suite_jobs import split_job_name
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

_MAX_SUITE_ARTIFACTS = 256  # the most jobs that a matrix of GitHub Actions can have
_MAX_ANCESTORS_SEARCHED = 1000
_MAX_BASELINE_RUNS_TRIED = 3
_SHORTEST_RETENTION = timedelta(days=1)


@dataclass(frozen=True)
class HeadReports:
    """The reports about a pull request's head commit that have arrived so far."""

    reports: list[Report]
    waiting_reason: WaitingReason | None = None
    """Why more reports may still arrive, or None if the workflow run has finished."""
    have_expired: bool = False
    """True if every job passed, but GitHub has deleted the reports since."""


def read_head_reports(context: PullRequestContext, checks: CommitChecks) -> HeadReports:
    """Return the reports of the latest run of the tests workflow for this pull request's head."""
    runs = [run for run in checks.workflow_runs if _is_tests_run_of(run, context.pull_request.head)]
    if not runs:
        # GitHub starts no `pull_request` workflow while a pull request has merge conflicts.
        return HeadReports([], "conflicts" if context.pull_request.mergeable is False else "no-run")
    return read_run_reports(context, checks, runs[-1])


def read_run_reports(context: CommitContext, checks: CommitChecks, run: WorkflowRun) -> HeadReports:
    # An artifact remains when its job is rerun, so a report counts only if the job's current result agrees with it.
    job_states = {job.name: job.state for job in checks.jobs if job.run_id == run.id}
    artifacts = _list_artifacts(context.api, run)
    reports = []
    for job_name, report in _reports_in(context, run, artifacts).items():
        job_state = job_states.get(job_name)
        agrees_with_job = job_state == "passed" or (job_state == "failed" and report.verdict != "pass")
        if agrees_with_job and report.target == context.base_ref:  # the pull request may have been retargeted since
            reports.append(report)

    if run.awaits_approval:
        return HeadReports(reports, "awaits-approval")
    if not run.is_completed:
        return HeadReports(reports, "running")
    # GitHub lists an artifact as expired for a while, and then not at all.
    is_old = datetime.now(UTC) - run.updated_at > _SHORTEST_RETENTION
    has_expired = any(artifact.expired for artifact in artifacts.values()) or (is_old and not artifacts)
    return HeadReports(reports, have_expired=has_expired and run.conclusion == "success")


def find_baseline(context: CommitContext, change: Change) -> Baseline | None:
    """Return the coverage to compare with: the reports of the merge base, or of its nearest ancestor that has any."""
    if not change.merge_base:
        return None
    for run in islice(_push_runs_nearest_first(context, change.merge_base), _MAX_BASELINE_RUNS_TRIED):
        reports = []
        for report in read_reports_by_job(context, run).values():
            if report.lines and all(suite.device for suite in report.suites):  # only a suite that ran has a device
                reports.append(report)
        if reports:
            changed = context.clone.head_tree.list_paths("diff-tree", "-r", "--name-only", run.head_sha, change.head)
            return Baseline(run.head_sha, reports, frozenset(changed))
    return None


def is_report_of(report: Report, commit: str) -> bool:
    """Return whether the report is about the commit, or about its merge into the base branch."""
    return report.change is not None and commit in (report.change.head, report.change.merged_head)


def _is_tests_run_of(run: WorkflowRun, head: PullRequestHead) -> bool:
    """Return whether a run belongs to this fork and branch. Another pull request may have the same commit."""
    if run.workflow_file != TESTS_WORKFLOW or run.event != "pull_request" or run.head_branch != head.ref:
        return False
    if head.repo is None:  # the fork was deleted
        return True
    return run.head_repository is not None and run.head_repository.id == head.repo.id


def _push_runs_nearest_first(context: CommitContext, commit: str) -> Iterator[WorkflowRun]:
    """Yield the latest finished run of the tests workflow on a push of `commit`, and then those of its ancestors."""
    yield from finished_push_runs(context.api, head_sha=commit)[:1]

    latest_run_by_commit: dict[str, WorkflowRun] = {}
    for run in finished_push_runs(context.api):
        latest_run_by_commit.setdefault(run.head_sha, run)
    history = context.clone.head_tree.run("rev-list", f"--max-count={_MAX_ANCESTORS_SEARCHED}", commit).decode().split()
    for ancestor in history[1:]:
        if ancestor in latest_run_by_commit:
            yield latest_run_by_commit[ancestor]


def finished_push_runs(api: GitHubApi, **filters: str) -> list[WorkflowRun]:
    """Return the recent runs of the tests workflow that a push started and that ran to their end, newest first."""
    with ignore_not_found():  # the repository may not have the workflow
        path = f"actions/workflows/{TESTS_WORKFLOW}/runs"
        runs = api.paginate(WorkflowRun, path, "workflow_runs", event="push", **filters)
        return [run for run in islice(runs, PAGE_SIZE) if run.conclusion in ("success", "failure")]
    return []


def is_measurement_report(report: Report) -> bool:
    """Return whether the report is that of a job which only runs measurements, on special hardware."""
    return (
        {"tests", "analyse", "commands", "coverage"}.isdisjoint(report.steps)
        and bool(report.measurement_runs)
        and not report.suites
    )


def read_reports_by_job(
    context: CommitContext, run: WorkflowRun, job_names: Collection[str] | None = None
) -> dict[str, Report]:
    """Return the reports of a run, or only those of some jobs, by the name of the job that made each."""
    artifacts = _list_artifacts(context.api, run)
    if job_names is not None:
        wanted_names = {REPORT_ARTIFACT_PREFIX + name for name in job_names}
        artifacts = {name: item for name, item in artifacts.items() if name in wanted_names}
    return _reports_in(context, run, artifacts)


def _list_artifacts(api: GitHubApi, run: WorkflowRun) -> dict[str, Artifact]:
    """Return the latest artifact of each name that holds a report."""
    artifacts = sorted(
        api.paginate(Artifact, f"actions/runs/{run.id}/artifacts", "artifacts"), key=lambda item: item.id
    )
    return {item.name: item for item in artifacts if item.name.startswith((REPORT_ARTIFACT_PREFIX, ANALYSIS_ARTIFACT))}


def _reports_in(context: CommitContext, run: WorkflowRun, latest_by_name: Mapping[str, Artifact]) -> dict[str, Report]:
    """A job may report only on its own suite."""
    suite_artifact_names = sorted(name for name in latest_by_name if name.startswith(REPORT_ARTIFACT_PREFIX))
    reports = {}
    for name in suite_artifact_names[:_MAX_SUITE_ARTIFACTS]:
        job_name = name.removeprefix(REPORT_ARTIFACT_PREFIX)
        suite_name, variant = split_job_name(job_name)
        report = _read_report(context, run, latest_by_name[name])
        if report and (is_measurement_report(report) or [suite.name for suite in report.suites] == [suite_name]):
            suites = [suite.model_copy(update={"variant": variant or None}) for suite in report.suites]
            reports[SUITE_JOB_PREFIX + job_name] = report.model_copy(update={"suites": suites})

    if ANALYSIS_ARTIFACT in latest_by_name:
        report = _read_report(context, run, latest_by_name[ANALYSIS_ARTIFACT])
        # With no suite, lines can only come from a command that writes a coverage report.
        if report and not report.suites and (report.commands or not report.lines):
            reports[ANALYSIS_JOB] = report
    return reports


def _read_report(context: CommitContext, run: WorkflowRun, artifact: Artifact) -> Report | None:
    """Return the report in an artifact, or None if it holds no valid report about the run's commit."""
    report = context.session.cached_download(("artifact", artifact.id), lambda: _download_report(context.api, artifact))
    if report and is_report_of(report, run.head_sha):
        return report
    return None


def _download_report(api: GitHubApi, artifact: Artifact) -> Report | None:
    """The zip file is untrusted, so nothing is extracted to disk and at most `MAX_REPORT_BYTES` are decompressed."""
    if artifact.expired or artifact.size_in_bytes > MAX_REPORT_BYTES:
        return None
    with api.download(f"actions/artifacts/{artifact.id}/zip", MAX_REPORT_BYTES) as zip_file:
        if zip_file is None:
            return None
        try:
            with zipfile.ZipFile(zip_file) as archive, archive.open(REPORT_FILE) as report_file:
                return Report.model_validate_json(report_file.read(MAX_REPORT_BYTES))
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, RuntimeError, EOFError, OSError):
            log.warning("The artifact %s holds no valid %s, so its job has no result.", artifact.id, REPORT_FILE)
            return None
