"""A base branch without a policy or a tests workflow, and results that are gone or are for another branch."""

import pytest

from checks.core.workflow_names import IDLE_RUN_NAME
from tests.checks.bot.sample_repository import POLICY, TITLE

STRICT_POLICY = POLICY.replace('levels.setup-missing = "off"\n', "")


@pytest.mark.parametrize(
    ("files", "missing"),
    [
        ({"checks.toml": None}, "lacks `checks.toml`, `.github/workflows/checks-tests.yml`"),
        ({"checks.toml": STRICT_POLICY}, "lacks `.github/workflows/checks-tests.yml`"),
    ],
)
def test_a_branch_that_was_cut_before_adoption_does_not_pass_untested(github, files, missing):
    github.commit_to_branch(files, "old")
    pull_request = github.open_pull_request(base="old")
    result = github.post(pull_request)
    assert (result["verdict"], github.required_check_state(pull_request)) == ("incomplete", "failure")
    assert missing in result.findings("setup-missing")[0]["message"]

    for login, state in (("contributor", "failure"), ("maintainer", "success")):
        github.add_comment(pull_request, login, "/skip-ci setup")
        github.post(pull_request)
        assert github.required_check_state(pull_request) == state


def test_the_results_for_one_base_branch_do_not_count_for_another(github_with_tests):
    github = github_with_tests
    github.commit_to_branch({"other.txt": ""}, "next")
    pull_request = github.open_pull_request()
    github.run_tests_workflow(pull_request["head"], "add")
    assert github.post(pull_request)["verdict"] == "pass"
    pull_request["base"]["ref"] = "next"
    assert github.post(pull_request).rules("tests-") == [("tests-missing", "warning")]


@pytest.mark.parametrize("token", ["actions", "app"])
@pytest.mark.parametrize("is_still_listed", [True, False])
@pytest.mark.full
def test_a_pass_outlives_its_artifacts(github_with_tests, token, is_still_listed):
    github = github_with_tests
    pull_request = github.open_pull_request()
    run = github.run_tests_workflow(pull_request["head"], "add")
    github.post(pull_request, token=token)
    coverage = github.comment_text(pull_request, "coverage")
    github.artifacts[run["id"]] = [each | {"expired": True} for each in github.artifacts[run["id"]] if is_still_listed]

    for _ in range(2):
        assert github.post(pull_request, token=token).rules("results-") == [("results-expired", "note")]
        assert github.required_check_state(pull_request) == "success"
    assert github.comment_text(pull_request, "coverage") == coverage

    # Only a pass is remembered, so one that has been withdrawn cannot come back without tests.
    for title in ("no tag", TITLE):
        pull_request["title"] = title
        github.post(pull_request, token=token)
        assert github.required_check_state(pull_request) == "failure"


def test_the_run_that_an_edit_starts_withdraws_no_pass_even_if_it_awaits_approval(github_with_tests):
    github = github_with_tests
    pull_request = github.open_pull_request()
    github.run_tests_workflow(pull_request["head"], "add")
    idle = github.start_run(pull_request["head"], "checks-tests.yml", "checks tests")
    idle |= {"display_title": IDLE_RUN_NAME, "status": "completed", "conclusion": "action_required"}
    assert github.post(pull_request)["verdict"] == "pass"
