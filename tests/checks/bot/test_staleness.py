"""A change on GitHub during a refresh never leaves an outdated verdict behind."""

import json

from tests.checks.bot.faults import is_post_to, on_first_request
from tests.checks.bot.sample_repository import TITLE, UNCOVERED


def test_a_slow_run_for_an_old_commit_does_not_overwrite_the_newer_one(github):
    pull_request = github.open_pull_request(title="no tag")

    def push_and_fix_title():
        pull_request["title"] = TITLE
        github.push(pull_request, UNCOVERED)

    github.before_request = on_first_request(lambda request: request.path.endswith("/statuses"), push_and_fix_title)
    old = pull_request["head"]["sha"]
    github.post(pull_request)
    assert old[:7] not in json.dumps([request.body for request in github.requests])
    assert pull_request["head"]["sha"][:7] in github.comment_text(pull_request, "review")


def test_a_push_between_two_writes_leads_to_comments_about_the_new_head(github):
    pull_request = github.open_pull_request()
    github.before_request = on_first_request(is_post_to("/comments"), lambda: github.push(pull_request, UNCOVERED))
    github.post(pull_request)
    assert all(
        pull_request["head"]["sha"][:7] in github.comment_text(pull_request, kind) for kind in ("review", "status")
    )


def test_tests_that_end_during_a_run_are_not_left_pending(github_with_tests):
    pull_request = github_with_tests.open_pull_request()
    run = github_with_tests.run_tests_workflow(pull_request["head"], "add")
    job = github_with_tests.check_runs[0]
    run["status"] = job["status"] = "in_progress"

    def finish_tests():
        job["status"] = "completed"
        github_with_tests.finish_run(run)

    github_with_tests.before_request = on_first_request(is_post_to("/comments"), finish_tests)
    github_with_tests.post(pull_request)
    assert github_with_tests.required_check_state(pull_request) == "success"
