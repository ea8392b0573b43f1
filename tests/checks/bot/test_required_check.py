"""The required check shows the bot's verdict on the right pull request."""

import pytest


@pytest.mark.parametrize("token", ["actions", "app"])
def test_a_job_that_takes_the_required_checks_name_is_overridden(github, token):
    pull_request = github.open_pull_request(title="no tag")
    github.post(pull_request, token=token)
    github.add_job(github.start_run(pull_request["head"]), "checks", "success")
    github.post(pull_request, token=token)
    assert github.required_check_state(pull_request) == "failure"


@pytest.mark.parametrize("token", ["actions", "app", "personal"])
def test_the_same_commit_offered_to_a_lenient_branch_does_not_turn_the_check_green(github, token):
    github.commit_to_branch({"checks.toml": ""}, "old")
    strict = github.open_pull_request(title="no tag")
    lenient = github.open_pull_request(title="no tag", base="old", sha=strict["head"]["sha"])
    for pull_request in (lenient, strict, lenient):
        github.post(pull_request, token=token)
    assert github.required_check_state(strict) == "failure"
    github.add_job(github.start_run(lenient["head"]), "checks", "failure")
    github.post(lenient, token=token)
    github.check_runs[:] = [check for check in github.check_runs if check["id"] not in github.logs]
    assert github.required_check_state(strict) == "failure"
    strict["state"] = "closed"
    github.post(lenient, token=token)
    assert github.required_check_state(lenient) == "success"


@pytest.mark.full
@pytest.mark.parametrize("token", ["actions", "app"])
@pytest.mark.parametrize("fixed_first", [0, 1])
def test_a_commit_of_two_failing_pull_requests_passes_only_once_both_do(github, token, fixed_first):
    github.commit_to_branch({"other.txt": ""}, "release")
    first = github.open_pull_request(title="no tag")
    both = [first, github.open_pull_request(title="no tag", base="release", sha=first["head"]["sha"])]
    for pull_request in both:
        github.post(pull_request, token=token)
    published = len(github.statuses) + len(github.check_runs)
    for pull_request in both:
        github.post(pull_request, token=token)
    assert len(github.statuses) + len(github.check_runs) == published

    fixed, still_failing = both[fixed_first], both[1 - fixed_first]
    fixed["title"] = "[Docs] Add a tag"
    github.post(fixed, token=token)
    assert github.required_check_state(still_failing) == "pending"
    for pull_request in still_failing, fixed:
        github.post(pull_request, token=token)
        assert github.required_check_state(still_failing) == "failure"
    still_failing["title"] = "[Docs] Add a tag"
    github.post(still_failing, token=token)
    assert github.required_check_state(fixed) == "success"


def test_a_job_that_could_not_publish_the_check_does_not_pass_for_one_that_did(github):
    assert github.post(github.open_pull_request(), "--exit-zero", token="read-only").code == 2
