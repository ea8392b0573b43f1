"""Which uploaded reports count as the results of a pull request."""

import pytest

MISSING_RESULT = [("tests-missing", "warning"), ("coverage-unmeasured", "note")]


def test_a_run_counts_only_for_its_own_commit_fork_and_workflow(github_with_tests):
    pull_request = github_with_tests.open_pull_request()
    run = github_with_tests.run_tests_workflow(pull_request["head"], "add")
    assert github_with_tests.post(pull_request).code == 0
    for change in ({"head_repository": {"id": 3}}, {"head_branch": "other"}, {"event": "push"}, {"path": "mine.yml"}):
        github_with_tests.runs[0] = run | change
        assert github_with_tests.post(pull_request).suites["add"]["status"] == "planned"
    github_with_tests.run_tests_workflow(
        pull_request["head"], "add", edit=lambda report: report["change"].update(head="0" * 40)
    )
    assert github_with_tests.post(pull_request).rules() == MISSING_RESULT


@pytest.mark.parametrize(
    "files",
    [
        {"../../report.json": "{}"},
        {"report.json": "[" * 100_000},
        {"report.json": '{"verdict": "great"}'},
        {"report.json": " " * (70 << 20)},
        None,
    ],
    ids=["elsewhere", "deep", "invalid", "bomb", "no zip"],
)
def test_an_artifact_that_is_no_report_is_a_missing_result(github_with_tests, files):
    pull_request = github_with_tests.open_pull_request()
    run = github_with_tests.start_run(pull_request["head"], "checks-tests.yml")
    artifact = github_with_tests.upload_artifact(run, "checks-report-add", files or {})
    if files is None:
        github_with_tests.zips[artifact["id"]] = b"PK"
    github_with_tests.add_job(run, "suite add", "success")
    github_with_tests.finish_run(run)
    assert github_with_tests.post(pull_request).rules() == MISSING_RESULT


def test_a_suite_that_is_running_again_is_pending_and_its_old_artifact_does_not_count(github_with_tests):
    pull_request = github_with_tests.open_pull_request()
    run = github_with_tests.run_tests_workflow(pull_request["head"], "add")
    github_with_tests.post(pull_request)
    github_with_tests.restart_run(run, lambda job: True)
    assert github_with_tests.post(pull_request).code == 2
    assert github_with_tests.required_check_state(pull_request) == "pending"
    github_with_tests.add_job(run, "suite add", "failure", "The runner lost communication with the server.")
    github_with_tests.finish_run(run)
    assert github_with_tests.post(pull_request)["verdict"] == "incomplete"
    assert github_with_tests.required_check_state(pull_request) == "failure"


def test_a_run_of_the_same_commit_from_another_fork_does_not_replace_this_forks_run(github_with_tests):
    pull_request = github_with_tests.open_pull_request()
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    other = github_with_tests.start_run(pull_request["head"] | {"ref": "other"}, "checks-tests.yml", "checks tests")
    github_with_tests.add_job(other, "suite add", "cancelled")
    assert github_with_tests.post(pull_request).code == 0


def test_a_pull_request_that_waits_is_told_why(github_with_tests):
    pull_request = github_with_tests.open_pull_request()
    assert "has not started" in github_with_tests.post(pull_request).suites["add"]["reason"]
    pull_request["mergeable"] = False
    assert "conflicts with its base" in github_with_tests.post(pull_request).suites["add"]["reason"]
