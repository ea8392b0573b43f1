"""Findings as review comments beside their lines."""

from tests.checks.bot.faults import is_post_to
from tests.checks.bot.sample_repository import UNCOVERED


def test_a_finding_outside_every_hunk_goes_into_the_summary_alone(github_with_tests):
    pull_request = github_with_tests.open_pull_request(
        {"calc/add.py": "def add(a, b):\n    return 0\n", "calc/mul.py": "def mul(a, b):\n    1 / 0\n"}
    )
    github_with_tests.files_without_patch = {"calc/mul.py"}  # as for a large file
    github_with_tests.run_tests_workflow(pull_request["head"], "add", "mul")
    github_with_tests.post(pull_request)
    assert [path for _, path in github_with_tests.writes if path.endswith("reviews")] == []
    assert all(
        place in github_with_tests.comment_text(pull_request, "review")
        for place in ("tests/test_add.py:5", "calc/mul.py:2")
    )


def test_a_finding_goes_inline_once_even_when_a_push_moves_its_line(github_with_tests):
    pull_request = github_with_tests.open_pull_request(UNCOVERED)
    for _ in range(2):
        github_with_tests.run_tests_workflow(pull_request["head"], "add")
        github_with_tests.post(pull_request)
        github_with_tests.push(pull_request, {"calc/add.py": "# Moved.\n" + UNCOVERED["calc/add.py"]})
    assert [
        (comment["line"], "No test ran" in comment["body"]) for comment in github_with_tests.inline_comments[1]
    ] == [(6, True)]
    assert github_with_tests.annotations[github_with_tests.check_runs[-1]["id"]][0]["start_line"] == 7


def test_two_runs_side_by_side_leave_one_inline_comment(github_with_tests):
    github = github_with_tests
    pull_request = github.open_pull_request(UNCOVERED)
    github.run_tests_workflow(pull_request["head"], "add")

    def post_it_first(request):
        if is_post_to("/reviews")(request):
            github.answer(request)

    github.before_request = post_it_first
    github.post(pull_request)
    assert len(github.reviews[1]) == 2
    assert len(github.inline_comments[1]) == 1
