"""Requests are retried after an error or a rate limit, and no write is applied twice."""

import pytest

from tests.checks.bot.faults import is_post_to, on_first_request, raising
from tests.checks.bot.local_github.http_server import DropResponse, ErrorResponse
from tests.checks.bot.sample_repository import BROKEN


@pytest.mark.parametrize("ending", ["/comments", "/check-runs", "/reviews"])
def test_a_post_whose_reply_is_lost_is_not_sent_again(github_with_tests, sleeps, ending):
    pull_request = github_with_tests.open_pull_request(BROKEN)
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    github_with_tests.before_request = on_first_request(is_post_to(ending), raising(DropResponse()))
    github_with_tests.post(pull_request)
    assert len(sleeps) == 1
    written = [path.rpartition("/")[2] for _, path in github_with_tests.writes]
    assert written == [pull_request["head"]["sha"], "check-runs", "labels", *["comments"] * 3, "reviews"]


@pytest.mark.parametrize(
    ("failure", "pause"),
    [
        (ErrorResponse(502, "Bad Gateway"), 0.1),
        (ErrorResponse(403, "Slow down", Retry_After=7), 7),
        (ErrorResponse(429, "Slow down", Retry_After=7, X_RateLimit_Remaining=0, X_RateLimit_Reset=1030), 7),
        (ErrorResponse(403, "API rate limit exceeded", X_RateLimit_Remaining=0, X_RateLimit_Reset=1030), 31),
        (ErrorResponse(403, "You have exceeded a secondary rate limit", X_RateLimit_Remaining=9), 60),
        (ErrorResponse(429, "Too many requests"), 60),
    ],
)
def test_a_write_is_tried_again_after_the_pause_that_github_asks_for(github, sleeps, failure, pause):
    pull_request = github.open_pull_request()
    github.before_request = on_first_request(is_post_to("/comments"), raising(failure))
    github.post(pull_request)
    assert sleeps == [pause]
    assert len(github.comments[1]) == 2


def test_a_rate_limit_that_lasts_long_is_not_waited_out(github, sleeps):
    github.before_request = raising(ErrorResponse(403, "API rate limit exceeded", Retry_After=3000))
    assert "rate limit" in github.post(github.open_pull_request()).refusal
    assert sleeps == []
