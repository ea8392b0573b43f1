"""The limit on the rate of writes, and `--dry-run`."""

import re

import pytest

from checks.bot.github.client import WriteRateLimiter
from checks.bot.github.errors import GitHubUnavailable
from tests.checks.bot.sample_repository import BROKEN


def test_writes_are_paced(sleeps):
    limiter = WriteRateLimiter(80)
    for _ in range(81):
        limiter.wait_for_turn()
    assert sleeps == [60]


def test_the_501st_write_of_an_hour_is_put_off_until_that_hour_ends(sleeps):
    limiter = WriteRateLimiter(80)
    for _ in range(500):
        limiter.wait_for_turn()
    with pytest.raises(GitHubUnavailable) as error:
        limiter.wait_for_turn()
    assert error.value.retry_after == 3600


def test_a_dry_run_prints_every_write_and_makes_none(github_with_tests):
    pull_request = github_with_tests.open_pull_request(BROKEN)
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    github_with_tests.add_comment(pull_request, "contributor", "/re-run all-failed")
    result = github_with_tests.post(pull_request, "--dry-run")
    endpoints = re.findall(r"^Would POST (?:.*/)?(.*)", result.err, re.MULTILINE)
    status = pull_request["head"]["sha"]
    assert endpoints == ["rerun-failed-jobs", "reactions", status, "check-runs", "labels", *["comments"] * 3, "reviews"]
    assert github_with_tests.writes == []
