"""`checks post --all` in a repository with many open pull requests."""

import pytest

from tests.checks.bot.local_github.http_server import ErrorResponse


def answered(github):
    """The pull requests that have a comment, in the order in which they got it."""
    return sorted(
        (number for number in github.pulls if github.comments[number]), key=lambda n: github.comments[n][0]["id"]
    )


def open_many(github, count):
    sha = github.open_pull_request()["head"]["sha"]
    github.pulls[max(github.pulls)]["state"] = "closed"
    return [github.open_pull_request(sha=sha) for _ in range(count)]


def test_only_what_changed_since_the_bot_was_installed_is_answered(github):
    old, _, _ = open_many(github, 3)
    github.install_workflows("checks-tests.yml")
    new = github.open_pull_request({"README.md": "New"})
    github.add_comment(old, "contributor", "Ping")
    github.comments[old["number"]].clear()
    assert github.cli("post", "--all", "--exit-zero").code == 0
    assert answered(github) == [old["number"], new["number"]]


@pytest.mark.full
def test_500_pull_requests_take_a_fifth_of_the_hourly_limit_newest_first_and_the_next_sweep_goes_on(github):
    github.install_workflows("checks-tests.yml")
    newest_first = [pull_request["number"] for pull_request in reversed(open_many(github, 500))]
    github.cli("post", "--all", "--exit-zero")
    assert len(github.requests) <= 200
    first_sweep = answered(github)
    assert first_sweep[:4] == newest_first[:4]

    github.cli("post", "--all", "--exit-zero")
    assert len(github.requests) <= 200
    next_in_line = [number for number in newest_first if number not in first_sweep]
    assert answered(github)[len(first_sweep) :][:3] == next_in_line[:3]


def test_a_refusal_for_one_pull_request_does_not_stop_the_sweep(github):
    def refuse_the_newest(request):
        if request.path.endswith("/issues/3/comments"):
            raise ErrorResponse(422, "Validation Failed")

    open_many(github, 2)
    github.before_request = refuse_the_newest
    result = github.cli("post", "--all", "--exit-zero")
    assert (result.code, answered(github)) == (2, [2])
    assert "Pull request 3: GitHub refused" in result.err


def test_the_event_of_a_merged_pull_requests_workflow_leads_to_its_backport(github):
    github.commit_to_branch({}, "release/2.6")
    pull_request = github.open_pull_request()
    pull_request["labels"].append({"name": "cherry-pick: release/2.6"})
    github.merge(pull_request)
    github.post_event({"workflow_run": github.start_run(pull_request["head"], "checks-lint.yml")})
    assert "The backport to `release/2.6`" in github.comments[1][0]["body"]


def test_a_pull_request_with_no_answer_comes_before_newer_ones_that_people_only_commented_on(github):
    ignored, discussed = open_many(github, 2)
    github.post(discussed)
    github.add_comment(discussed, "contributor", "Ping")
    github.cli("post", "--all")
    first_read = next(request.path for request in github.requests if "/pulls/" in request.path)
    assert first_read.endswith(f"/pulls/{ignored['number']}")
