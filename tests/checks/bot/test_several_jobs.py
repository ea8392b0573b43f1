"""Suites that run as several CI jobs, and the history of failures on the default branch."""

import json

import pytest

from tests.checks.bot.sample_repository import BROKEN, GOOD, POLICY

BOTH = GOOD | {"calc/mul.py": "def mul(a, b):\n    return b * a\n"}


def report_job(github, run, name, shard):
    report = github.make_ci_report(run["head_sha"], "--shard", shard)
    github.upload_artifact(run, f"checks-report-{name}", {"report.json": json.dumps(report)})
    github.add_job(run, f"suite {name}", "success")


def test_every_shard_on_every_python_has_to_report(github_with_tests):
    github = github_with_tests
    github.commit_to_branch(
        {"checks.toml": 'coverage.threshold = 100\nsuites.all = {shards = 2, pythons = ["3.11", "3.13"]}'}
    )
    pull_request = github.open_pull_request(BOTH)
    run = github.start_run(pull_request["head"], "checks-tests.yml", "checks tests")
    report_job(github, run, "all (3.11, 1 of 2)", "1/2")
    assert [suite["status"] for suite in github.post(pull_request)["suites"]] == ["planned"]

    github.finish_run(run)
    (missing,) = github.post(pull_request).findings("tests-missing")
    assert missing["message"] == "The suite `all` has no result from `all (3.13)`, `all (3.11, 2 of 2)`."

    github.add_comment(pull_request, "maintainer", "/skip-ci suite all (3.11, 2 of 2)")
    assert github.post(pull_request)["verdict"] == "incomplete"
    assert "Comment `/skip-ci all`" in github.comments[1][-1]["body"]

    report_job(github, run, "all (3.11, 2 of 2)", "2/2")
    report_job(github, run, "all (3.13, 1 of 2)", "1/2")
    report_job(github, run, "all (3.13, 2 of 2)", "1/2")
    assert github.post(pull_request)["verdict"] == "incomplete"

    report_job(github, run, "all (3.13, 2 of 2)", "2/2")
    result = github.post(pull_request)
    assert (result["verdict"], result["suites"][0]["passed"], result["coverage"]["patch"]["percent"]) == (
        "pass",
        4,
        100,
    )


@pytest.mark.full
def test_a_failing_test_shows_its_failures_on_the_default_branch_and_the_entry_that_quarantines_it(github_with_tests):
    github = github_with_tests
    github.run_tests_on_main("add")
    github.commit_to_branch(BROKEN)
    failed_run = github.run_tests_on_main("add")
    github.commit_to_branch(GOOD)
    github.run_tests_on_main("add")
    pull_request = github.open_pull_request(BROKEN)
    github.run_tests_workflow(pull_request["head"], "add")
    github.post(pull_request)

    review = github.comment_text(pull_request, "review")
    assert f"failed in 1 of the last 3 runs: [1]({failed_run['html_url']})" in review
    entry = review.partition("```toml\n")[2].partition("```")[0]
    github.commit_to_branch({"checks.toml": POLICY + entry})
    github.run_tests_workflow(pull_request["head"], "add", commit=github.test_merge(pull_request))
    assert github.post(pull_request).rules("tests-") == [("tests-tolerated", "warning")]
