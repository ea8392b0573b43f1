"""`/re-run`, `/recheck`, `/skip-ci` and `/help` in comments."""

import pytest

from tests.checks.bot.local_github.http_server import DropResponse
from tests.checks.bot.sample_repository import BROKEN


@pytest.fixture
def pull_request(github):
    """A pull request with two workflow runs, each of which has a failed job."""
    pull_request = github.open_pull_request()
    for name, states in (("ci", {"unit (3.11)": "failure", "docs": "success"}), ("gpu", {"kernels": "failure"})):
        run = github.start_run(pull_request["head"], f"{name}.yml", name)
        for job, state in states.items():
            github.add_job(run, job, state, "error: it broke")
        github.finish_run(run)
    return pull_request


def post_command(github, pull_request, login, text):
    """Add a comment and run the bot. Return the reactions to the comment, and the text of the bot's reply."""
    comment = github.add_comment(pull_request, login, text)
    github.post(pull_request)
    replies = github.bot_comments(pull_request, f"reply-{comment['id']}")
    return [reaction["content"] for reaction in github.reactions[comment["id"]]], "".join(r["body"] for r in replies)


def run_attempts(github):
    return [run["run_attempt"] for run in github.runs]


@pytest.mark.parametrize(
    ("login", "text", "reaction", "expected"),
    [
        ("contributor", "/re-run all-failed", ["+1"], [2, 2]),
        ("maintainer", "Flaky, I think.\r\n\r\n/RERUN  `Unit (3.11)` ", ["+1"], [2, 1]),
        ("contributor", "/re-run gpu / kernels", ["+1"], [1, 2]),
        ("expert", "/re-run all-failed", ["-1"], [1, 1]),
        ("passer-by", "/re-run kernels", ["-1"], [1, 1]),
        ("passer-by", "/recheck", ["+1"], [1, 1]),
        ("contributor", "> /re-run all-failed\n\n```\n/re-run kernels\n```\n\nTry /re-run kernels", [], [1, 1]),
    ],
)
def test_a_command_is_carried_out_for_those_who_may_give_it_and_acknowledged(
    github, pull_request, login, text, reaction, expected
):
    assert post_command(github, pull_request, login, text) == (reaction, "")
    assert run_attempts(github) == expected


def test_a_command_is_carried_out_once_even_if_a_reply_is_lost_or_the_review_comment_is_deleted(
    github, pull_request, sleeps
):
    def before_request(request):
        if request.path.endswith("/rerun"):
            raise DropResponse

    github.before_request = before_request
    assert post_command(github, pull_request, "contributor", "/re-run kernels") == (["+1"], "")
    assert "| ⏸️ | gpu / kernels |" in github.comment_text(pull_request, "status")
    github.add_job(github.runs[1], "kernels", "failure")
    github.finish_run(github.runs[1])
    github.comments[1].remove(github.bot_comments(pull_request, "review")[0])
    github.post(pull_request)
    assert run_attempts(github) == [1, 2]


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("/re-run kernals", "Try `kernels`"),
        ("/re-run docs", "still running"),
        ("/re-run jenkins", "where it ran"),
        ("/skip-ci checks", "No job is called"),
    ],
)
def test_a_command_that_cannot_be_carried_out_gets_a_reply(github, pull_request, text, expected_text):
    github.runs[0]["status"] = "in_progress"
    github.set_status(pull_request["head"]["sha"], "jenkins", "failure")
    github.post(pull_request)
    reaction, reply = post_command(github, pull_request, "maintainer", text)
    assert reaction == ["confused"]
    assert expected_text in reply


def test_a_rerun_before_any_job_has_started_says_so(github):
    reactions, reply = post_command(github, github.open_pull_request(), "contributor", "/re-run unit")
    assert reactions == ["confused"]
    assert "no job has started" in reply


def test_help_is_one_comment_however_often_it_is_asked_for(github, pull_request):
    for _ in range(2):
        assert post_command(github, pull_request, "passer-by", "/help")[0] == ["+1"]
    assert "`/re-run JOB`" in github.comment_text(pull_request, "help")


def test_a_skip_is_for_maintainers_is_shown_and_is_undone_by_a_push(github_with_tests):
    pull_request = github_with_tests.open_pull_request(BROKEN)
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    assert post_command(github_with_tests, pull_request, "contributor", "/skip-ci add")[0] == ["-1"]
    assert github_with_tests.required_check_state(pull_request) == "failure"
    assert post_command(github_with_tests, pull_request, "maintainer", "/skip-ci add")[0] == ["+1"]
    assert github_with_tests.required_check_state(pull_request) == "success"
    for kind in ("review", "status"):
        assert "skipped by `maintainer`" in github_with_tests.comment_text(pull_request, kind)
    github_with_tests.push(pull_request, {"README.md": "x"})
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    assert github_with_tests.post(pull_request).code == 1


def test_a_push_that_slips_in_before_a_skip_is_seen_does_not_inherit_it(github_with_tests):
    pull_request = github_with_tests.open_pull_request()
    github_with_tests.post(pull_request)
    comment = github_with_tests.add_comment(pull_request, "maintainer", "/skip-ci add")
    github_with_tests.push(pull_request, BROKEN)
    github_with_tests.post(pull_request)
    assert github_with_tests.required_check_state(pull_request) == "pending"
    assert "Comment again" in github_with_tests.comment_text(pull_request, f"reply-{comment['id']}")


def test_an_author_cannot_release_a_run_that_awaits_approval_by_running_it_again(github_with_tests):
    pull_request = github_with_tests.open_pull_request()
    github_with_tests.start_run(pull_request["head"], "checks-tests.yml", "checks tests").update(
        status="completed", conclusion="action_required"
    )
    reaction, reply = post_command(github_with_tests, pull_request, "contributor", "/re-run checks tests")
    assert reaction == ["confused"]
    assert run_attempts(github_with_tests) == [1]
    assert "has to approve" in reply
    assert "has to approve" in github_with_tests.comment_text(pull_request, "review")
