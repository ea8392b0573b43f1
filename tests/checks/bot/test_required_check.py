"""The required check shows the bot's verdict on the right pull request."""

import pytest

from tests.checks.bot.local_github.http_server import PREFIX, ErrorResponse


@pytest.mark.parametrize("token", ["actions", "app"])
def test_a_job_that_takes_the_required_checks_name_is_overridden(github, token):
    pull_request = github.open_pull_request(title="no tag")
    github.post(pull_request, token=token)
    github.add_job(github.start_run(pull_request["head"]), "checks", "success")
    github.post(pull_request, token=token)
    assert github.required_check_state(pull_request) == "failure"


@pytest.mark.parametrize("token", ["actions", "app", "personal"])
def test_the_same_commit_offered_to_a_lenient_branch_does_not_turn_the_check_green(github, token):
    github.commit_to_branch({"checks.toml": "levels.setup-missing = 'off'"}, "old")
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


@pytest.mark.parametrize("in_actions", ["true", ""])
def test_the_status_from_before_the_bot_became_an_app_is_kept_up_to_date(github, app_environment, in_actions):
    pull_request = github.open_pull_request(title="no tag")
    github.post(pull_request)
    pull_request["title"] = "[Docs] Add a tag"
    github.post(pull_request, GITHUB_ACTIONS=in_actions, **app_environment)
    assert github.required_check_state(pull_request) == "success"
    assert [check["conclusion"] for check in github.check_runs if check["name"] == "checks"] == ["success"]


@pytest.mark.parametrize(("new_name", "state", "code"), [("calc", "success", 0), ("renamed-again", None, 2)])
def test_a_write_follows_the_redirect_of_a_renamed_repository(github, new_name, state, code):
    def redirect(request):
        if request.is_write and not seen:
            seen.append(request)
            raise ErrorResponse(307, "Moved", Location=github.url + PREFIX + request.path.replace("calc", new_name))
        if "renamed-again" in request.path:
            raise ErrorResponse(307, "Moved", Location=github.url + PREFIX + request.path)

    seen = []
    pull_request = github.open_pull_request()
    github.before_request = redirect
    assert github.post(pull_request, "--exit-zero").code == code
    assert github.required_check_state(pull_request) == state
