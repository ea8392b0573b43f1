"""A whole refresh: given reports, outages, and the number of requests."""

import json
import re

import pytest

from tests.checks.bot.faults import raising
from tests.checks.bot.local_github.http_server import ErrorResponse
from tests.checks.bot.sample_repository import BROKEN, GOOD, TITLE, UNCOVERED
from tests.checks.repo import ROOT


def write_report(github, pull_request):
    file = github.folder / "report.json"
    file.write_text(json.dumps(github.make_ci_report(pull_request["head"]["sha"])))
    return file


def test_a_given_report_is_posted_only_while_it_is_of_the_head(github):
    pull_request = github.open_pull_request(UNCOVERED)
    file = github.folder / "report.json"
    (file).write_text(json.dumps(github.make_ci_report(pull_request["head"]["sha"])))
    assert github.post(pull_request, file).rules("coverage-t") == [("coverage-threshold", "error")]
    tested = pull_request["head"]["sha"]
    github.push(pull_request, GOOD)
    for options in ([], ["--exit-zero"]):
        message = github.post(pull_request, file, *options).refusal
        assert "not of the head" in message
        assert f"report is of {tested[:7]}, and the head is {pull_request['head']['sha'][:7]}" in message
        assert github.writes == []


def test_a_given_report_with_uncommitted_changes_is_refused(github):
    pull_request = github.open_pull_request(BROKEN)
    github.clone.write(GOOD | {"calc/forgotten.py": "", "job.log": "text"})
    file = github.folder / "report.json"
    file.write_text(github.clone.checks("run", "--skip", "lint,tests", "--for-post").out)
    assert "uncommitted changes to `calc/add.py` and 1 more." in github.post(pull_request, file).refusal
    assert github.writes == []


def test_the_leftovers_of_a_job_are_not_uncommitted_changes(github):
    pull_request = github.open_pull_request({"README.md": "# Calc\n"}, title="[Docs] Capitalise the name")
    github.clone.write({"job.log": "text", "earlier-report.json": "{}"})
    file = github.folder / "report.json"
    file.write_text(github.clone.checks("run", "--skip", "lint,tests", "--for-post").out)
    assert github.post(pull_request, file)["verdict"] == "pass"


def test_the_exit_status_follows_the_published_verdict_and_not_the_given_report(github):
    pull_request = github.open_pull_request(BROKEN)
    file = write_report(github, pull_request)
    assert github.post(pull_request, file).code == 1
    github.add_comment(pull_request, "maintainer", "/skip-ci add")
    assert github.post(pull_request, file).code == 0
    assert github.required_check_state(pull_request) == "success"


def test_a_report_that_is_named_twice_counts_once(github):
    pull_request = github.open_pull_request(UNCOVERED)
    file = write_report(github, pull_request)
    assert github.post(pull_request, file, file).suites["add"]["passed"] == 1


def test_a_report_that_cannot_be_posted_says_why(github):
    pull_request = github.open_pull_request(UNCOVERED)
    file = write_report(github, pull_request)
    assert "cannot be used with --all" in github.cli("post", "--all", file).refusal
    pull_request["state"] = "closed"
    assert "Pull request 1 is closed" in github.post(pull_request, file).err
    file.write_text(file.read_text()[:100])
    assert "cut short" in github.post(pull_request, file).refusal


@pytest.mark.parametrize(("title", "code"), [(TITLE, 0), ("no tag", 1)])
@pytest.mark.parametrize("trouble", ["read-only", "writes fail"])
def test_a_read_only_token_or_an_outage_never_changes_the_verdict(github, sleeps, tmp_path, title, code, trouble):
    def before_request(request):
        if request.is_write and trouble == "writes fail":
            raise ErrorResponse(500, "Server Error")

    pull_request = github.open_pull_request(title=title)
    github.before_request = before_request
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    result = github.post(pull_request, token="read-only" if trouble == "read-only" else "actions", **env)
    assert result.code == code
    assert github.comments[1] == []
    assert "::warning::" in result.err
    assert ("::error title=title-tag::" in result.err) == bool(code)
    assert result["verdict"].upper() in (tmp_path / "summary").read_text()


@pytest.mark.parametrize("route", ["/artifacts", "/zip", "/check-runs", "/main"])
def test_an_outage_while_reading_leaves_the_published_verdict_as_it_is(github_with_tests, sleeps, route):
    def before_request(request):
        if request.path.endswith(route):
            raise ErrorResponse(503, "Unavailable")

    pull_request = github_with_tests.open_pull_request()
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    github_with_tests.post(pull_request)
    github_with_tests.before_request = before_request
    assert "did not answer" in github_with_tests.post(pull_request).refusal
    assert github_with_tests.writes == []
    assert github_with_tests.required_check_state(pull_request) == "success"


def test_with_github_down_a_given_report_that_failed_still_fails(github, sleeps):
    pull_request = github.open_pull_request(BROKEN)
    file = github.folder / "report.json"
    (file).write_text(json.dumps(github.make_ci_report(pull_request["head"]["sha"])))
    github.before_request = raising(ErrorResponse(503, "Unavailable"))
    assert github.post(pull_request, file).code == 1
    assert github.post(pull_request, file, "--exit-zero").code == 2


def test_with_github_down_a_job_that_passed_does_not_pass_for_the_verdict(github, sleeps):
    pull_request = github.open_pull_request(UNCOVERED)  # only the bot applies the coverage threshold
    file = write_report(github, pull_request)
    github.before_request = raising(ErrorResponse(503, "Unavailable"))
    assert "did not answer" in github.post(pull_request, file).refusal


def test_the_calls_that_an_event_costs_are_those_in_the_manual(github_with_tests):
    def cost():
        github_with_tests.post(pull_request)
        return [
            str(len(github_with_tests.requests) - len(github_with_tests.writes)),
            str(len(github_with_tests.writes)),
        ]

    github_with_tests.run_tests_on_main()
    pull_request = github_with_tests.open_pull_request()
    costs = [cost(), cost()]
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    costs += [cost(), cost()]
    manual = (ROOT / "docs/bot-reference.md").read_text()
    assert [list(row) for row in re.findall(r"^\| [^|]+ \| (\d+) \| (\d+) \|$", manual, re.MULTILINE)] == costs
