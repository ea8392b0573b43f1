"""Signing in to GitHub, and the errors for wrong settings."""

import pytest

from tests.checks.bot.local_github.state import APP


def test_an_app_signs_in_with_its_key(github, app_environment):
    pull_request = github.open_pull_request()
    github.post(pull_request, token="", **app_environment)
    assert github.bot_comments(pull_request, "review")[0]["user"]["login"] == APP
    assert github.required_check_state(pull_request) == "success"


@pytest.mark.parametrize(
    ("args", "env", "expected_text"),
    [
        (["--pr", 9], {}, "404"),
        (["--pr", 1], {"token": "wrong"}, "401"),
        (["--pr", 9], {}, "any --pr"),
        (["--pr", 1], {"token": "wrong"}, "has not expired"),
        (["--pr", 1], {"token": "Bearer hunter2"}, "contains a space"),
        (["--pr", 1], {"CHECKS_APP_ID": "7", "CHECKS_APP_KEY": "hunter2.pem"}, "no file at that path"),
        (["--pr", 1], {"CHECKS_APP_ID": "7", "CHECKS_APP_KEY": "clone/README.md"}, "The file that CHECKS_APP_KEY"),
        (["--pr", 1], {"token": ""}, "no GitHub token"),
        (["--pr", 1, "--repo", "acme/../x"], {}, "not a repository's name"),
        (["--pr", 1], {"CHECKS_APP_ID": "7"}, "Set both"),
        (["--pr", 1], {"CHECKS_APP_ID": "7", "CHECKS_APP_KEY": "hunter2"}, "not a private key"),
        ([], {}, "--pr NUMBER"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_remedy(github, args, env, expected_text):
    github.open_pull_request()
    message = github.cli("post", *args, **env).refusal
    assert expected_text in message
    assert "hunter2" not in message


@pytest.mark.parametrize("url", ["http://[bad", "http://127.0.0.1:port", "https://", "127.0.0.1"])
def test_a_malformed_api_url_is_named(github, url):
    assert "which is not an HTTP URL" in github.post(github.open_pull_request(), GITHUB_API_URL=url).refusal
