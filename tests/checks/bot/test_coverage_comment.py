"""The coverage comment, and the baseline that it compares with."""

import pytest

from tests.checks.bot.sample_repository import POLICY, UNCOVERED

WHOLE_PROJECT_POLICY = POLICY + "coverage.project = true\n"


def test_by_default_the_comment_shows_the_patch_alone(github_with_tests):
    github_with_tests.run_tests_on_main()
    pull_request = github_with_tests.open_pull_request(UNCOVERED)
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    coverage = github_with_tests.post(pull_request)["coverage"]
    assert (coverage["patch"]["percent"], coverage["project"], coverage["comparison"]) == (50, None, "patch-only")
    assert "Whole project" not in github_with_tests.comment_text(pull_request, "coverage")


def test_missed_lines_are_linked_and_the_base_is_compared_with_what_did_not_run_carried_forward(github_with_tests):
    github_with_tests.commit_to_branch({"checks.toml": WHOLE_PROJECT_POLICY})
    github_with_tests.run_tests_on_main()
    pull_request = github_with_tests.open_pull_request(UNCOVERED)
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    coverage = github_with_tests.post(pull_request)["coverage"]
    github_with_tests.clone.git("checkout", "-q", "--detach", pull_request["head"]["sha"])
    assert coverage["project"] == github_with_tests.clone.checks("run", "--all")["coverage"]["project"]
    text = github_with_tests.comment_text(pull_request, "coverage")
    assert text.startswith("## ❌ Coverage: 50% of the patch")
    assert f"[6]({github_with_tests.url}/acme/calc/blob/{pull_request['head']['sha']}/calc/add.py?plain=1#L6)" in text
    for row in (
        "| Coverage | 100% | 83.33% | -16.67% |",
        "| Statements | 4 | 6 | +2 |",
        "| `CPU` | 50% | 83.33% | -16.67% |",
    ):
        assert row in text


def test_a_flag_that_did_not_run_is_carried_forward_and_marked(github_with_tests):
    github_with_tests.commit_to_branch({"checks.toml": WHOLE_PROJECT_POLICY + "suites.mul.flag = 'XPU'\n"})
    github_with_tests.run_tests_on_main()
    pull_request = github_with_tests.open_pull_request()
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    assert [flag["carried"] for flag in github_with_tests.post(pull_request)["coverage"]["flags"]] == [False, True]
    assert "| `XPU` | - | 50% | not run, so as on the base |" in github_with_tests.comment_text(
        pull_request, "coverage"
    )


@pytest.mark.full
def test_without_a_report_of_the_merge_base_the_nearest_ancestors_is_used_and_named(github_with_tests):
    github_with_tests.commit_to_branch({"checks.toml": WHOLE_PROJECT_POLICY})
    github_with_tests.run_tests_on_main("add")
    nearest = github_with_tests.commit_to_branch({"README.md": "one"})
    github_with_tests.run_tests_on_main()
    github_with_tests.commit_to_branch({"README.md": "two"})
    expired = github_with_tests.run_tests_on_main("add")
    github_with_tests.artifacts[expired["id"]][0]["expired"] = True
    pull_request = github_with_tests.open_pull_request()
    github_with_tests.commit_to_branch({"README.md": "later"})
    github_with_tests.run_tests_on_main("add")
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    assert github_with_tests.post(pull_request)["coverage"]["base_commit"] == nearest
    assert f"its nearest ancestor that has one, `{nearest[:7]}`" in github_with_tests.comment_text(
        pull_request, "coverage"
    )


def test_with_no_base_at_all_it_says_so(github_with_tests):
    github_with_tests.commit_to_branch({"checks.toml": WHOLE_PROJECT_POLICY})
    pull_request = github_with_tests.open_pull_request()
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    assert github_with_tests.post(pull_request)["coverage"]["base"] is None
    assert "cannot be compared with the base" in github_with_tests.comment_text(pull_request, "coverage")
    assert "| ? |" not in github_with_tests.comment_text(pull_request, "coverage")


def test_a_change_to_docs_passes_without_waiting_for_tests(github_with_tests):
    pull_request = github_with_tests.open_pull_request({"README.md": "x"})
    result = github_with_tests.post(pull_request)
    assert result.code == 0
    assert github_with_tests.required_check_state(pull_request) == "success"
    assert "No changed statement" in github_with_tests.comment_text(pull_request, "coverage")
