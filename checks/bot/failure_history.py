"""Looks up how often the tests that fail in a pull request have failed on the default branch.

The history is the reports of that branch's own runs, so the bot stores nothing. A test that passes on retry still
fails its run, so only the failed runs have to be read.
"""

from collections import defaultdict
from itertools import islice

from checks.bot.artifacts import finished_push_runs, read_reports_by_job
from checks.bot.commit_context import CommitContext
from checks.bot.github.payloads import WorkflowJob, WorkflowRun
from checks.core.paths import relative_path
from checks.core.report import FailureHistory, Report
from checks.core.suite_jobs import split_job_name
from checks.core.test_id import TestId
from checks.core.workflow_names import SUITE_JOB_PREFIX

_MAX_RUNS = 50
_MAX_FAILED_RUNS = 5  # each costs up to four requests
_MAX_JOBS_PER_RUN = 2
_MAX_TESTS = 10


def with_failure_history(context: CommitContext, report: Report) -> Report:
    failing_suites = {suite.name for suite in report.suites if suite.failed}
    branch = context.repository.default_branch
    if not failing_suites:
        return report

    runs_by_test: dict[str, list[str]] = defaultdict(list)
    run_count = failed_run_count = 0
    for run in islice(finished_push_runs(context.api, branch=branch), _MAX_RUNS):
        if run.conclusion == "failure":
            if failed_run_count == _MAX_FAILED_RUNS:
                break
            failed_run_count += 1
            reports = read_reports_by_job(context, run, _failed_jobs(context, run, failing_suites)).values()
            for test in {test for earlier in reports for suite in earlier.suites for test in suite.failed}:
                runs_by_test[test].append(run.html_url)
        run_count += 1

    history = []
    for test in dict.fromkeys(TestId(test) for suite in report.suites for test in suite.failed):
        if test in runs_by_test:
            entry = test.with_path(relative_path(test.path, context.run_context.project.root))
            history.append(
                FailureHistory(
                    test=test, branch=branch, runs=run_count, failed_runs=runs_by_test[test], quarantine_entry=entry
                )
            )
    return report.model_copy(update={"failure_history": history[:_MAX_TESTS]})


def _failed_jobs(context: CommitContext, run: WorkflowRun, suite_names: set[str]) -> list[str]:
    """Return the names, without their prefix, of the first jobs of these suites that failed in a run."""
    jobs = context.api.paginate(WorkflowJob, f"actions/runs/{run.id}/jobs", "jobs")
    names = [job.name.removeprefix(SUITE_JOB_PREFIX) for job in jobs if job.conclusion == "failure"]
    return [name for name in names if split_job_name(name)[0] in suite_names][:_MAX_JOBS_PER_RUN]
