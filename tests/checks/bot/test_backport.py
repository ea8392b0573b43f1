"""Backports for the label `cherry-pick: BRANCH`."""

import subprocess

import pytest

from tests.checks.bot.local_github.http_server import DropResponse
from tests.checks.bot.sample_repository import GOOD

BRANCH = "cherry-pick/1/release/2.6"


@pytest.fixture
def pull_request(github):
    """A pull request of two commits, labelled for a release branch that has diverged from `main`."""
    github.commit_to_branch({"VERSION": "2.6"}, "release/2.6")
    pull_request = github.open_pull_request(body="## Motivation\n\nAsk @team.\n\n```\n@decorator\n```")
    github.push(pull_request, {"NOTES": "swapped"}, "Note it")
    github.commit_to_branch({"calc/later.py": "x = 1\n"})
    pull_request["labels"].append({"name": "cherry-pick: release/2.6"})
    return pull_request


def bot_reply(github):
    (comment,) = github.comments[1]
    return comment["body"]


@pytest.mark.parametrize("how", ["squash", "merge", "rebase"])
def test_a_label_on_a_merged_pull_request_opens_a_backport_that_passes_the_rules(github, pull_request, how):
    github.merge(pull_request, how)
    github.post(pull_request, token="app")
    backport = github.pulls[2]
    assert backport["title"] == "[Cherry-Pick][OP] Swap the terms(#1)"
    assert backport["base"]["ref"] == "release/2.6"
    assert backport["body"].startswith("Cherry-pick of #1, by `contributor`, to `release/2.6`.\n\n---\n\n## Motivation")
    assert "@team" not in backport["body"]
    assert "@decorator" in backport["body"]
    assert github.origin.git("diff", "--name-only", "release/2.6", BRANCH).split() == ["NOTES", "calc/add.py"]
    assert backport["html_url"] in bot_reply(github)
    github.post(pull_request, token="app")
    assert github.writes == []
    assert github.post(backport, token="app").code == 0


def test_a_conflict_is_reported_with_commands_that_lead_to_it(github, pull_request):
    github.commit_to_branch({"calc/add.py": "def add(a, b):\n    return sum((a, b))\n"}, "release/2.6")
    github.merge(pull_request)
    github.post(pull_request, token="app")
    assert "has conflicts in `calc/add.py`" in bot_reply(github)
    assert github.branch_tip(BRANCH) == ""
    script = bot_reply(github).partition("```sh\n")[2].partition("```")[0]
    by_hand = subprocess.run(script, shell=True, cwd=github.clone.path, capture_output=True, text=True)
    assert "CONFLICT" in by_hand.stdout


def test_a_lost_reply_opens_no_second_backport_and_a_sweep_finds_a_missed_one(github, pull_request, sleeps):
    def before_request(request):
        if request.is_write and request.path.endswith("/pulls"):
            raise DropResponse

    github.merge(pull_request)
    github.before_request = before_request
    github.cli("post", "--all", token="app")
    assert list(github.pulls) == [1, 2]
    assert "pull request 2" in bot_reply(github)


def test_nothing_is_pushed_when_it_should_not_be(github, pull_request):
    pull_request["state"] = "closed"
    github.post(pull_request, token="app")
    assert github.comments[1] == []
    github.merge(pull_request)
    assert f"Would push {BRANCH}" in github.post(pull_request, "--dry-run", token="app").err
    github.post(pull_request)
    assert "needs a GitHub App" in bot_reply(github)
    github.commit_to_branch(GOOD | {"NOTES": "swapped"}, "release/2.6")
    github.post(pull_request)
    assert "already has this change" in bot_reply(github)
    assert github.branch_tip(BRANCH) == ""


@pytest.mark.parametrize("target", ["release/9", "--force x", "../main"])
def test_a_label_that_names_no_branch_is_answered(github, pull_request, target):
    pull_request["labels"] = [{"name": f"cherry-pick: {target}"}]
    github.merge(pull_request)
    github.post(pull_request, token="app")
    assert "There is no branch" in bot_reply(github)


def test_a_backport_of_a_conventional_title_passes_its_rules(github, pull_request):
    for branch in ("main", "release/2.6"):
        github.commit_to_branch({"checks.toml": 'preset = "conventional"\nlevels.setup-missing = "off"'}, branch)
    pull_request["title"] = "fix: swap the terms"
    github.merge(pull_request)
    github.post(pull_request, token="app")
    assert github.pulls[2]["title"] == "fix: swap the terms (#1)"
    assert github.post(github.pulls[2]).code == 0
