import subprocess

import pytest

from tests.checks.bot.project import GOOD
from tests.checks.bot.transport import Lost

BRANCH = "cherry-pick/1/release/2.6"


@pytest.fixture
def pull(github):
    """Of two commits, and labelled for a release branch that has gone its own way."""
    github.land({"VERSION": "2.6"}, "release/2.6")
    pull = github.propose(body="## Motivation\n\nAsk @team.\n\n```\n@decorator\n```")
    github.push(pull, {"NOTES": "swapped"}, "Note it")
    github.land({"calc/later.py": "x = 1\n"})
    pull["labels"].append({"name": "cherry-pick: release/2.6"})
    return pull


def said(github):
    (comment,) = github.comments[1]
    return comment["body"]


@pytest.mark.parametrize("how", ["squash", "merge", "rebase"])
def test_a_label_on_a_merged_pull_request_opens_a_backport_that_passes_the_rules(github, pull, how):
    github.merge(pull, how)
    github.post(pull, token="app")
    made = github.pulls[2]
    assert (made["title"], made["base"]["ref"]) == ("[Cherry-Pick][OP] Swap the terms(#1)", "release/2.6")
    assert made["body"].startswith("Cherry-pick of #1, by `contributor`, to `release/2.6`.\n\n---\n\n## Motivation")
    assert ("@team" in made["body"], "@decorator" in made["body"]) == (False, True)
    assert github.origin.git("diff", "--name-only", "release/2.6", BRANCH).split() == ["NOTES", "calc/add.py"]
    assert made["html_url"] in said(github)
    github.post(pull, token="app")
    assert github.writes == []
    assert github.post(made, token="app").code == 0


def test_a_conflict_is_reported_with_commands_that_lead_to_it(github, pull):
    github.land({"calc/add.py": "def add(a, b):\n    return sum((a, b))\n"}, "release/2.6")
    github.merge(pull)
    github.post(pull, token="app")
    assert ("conflicts in `calc/add.py`" in said(github), github.tip(BRANCH)) == (True, "")
    script = said(github).partition("```sh\n")[2].partition("```")[0]
    assert (
        "CONFLICT" in subprocess.run(script, shell=True, cwd=github.clone.path, capture_output=True, text=True).stdout
    )


def test_a_lost_reply_opens_no_second_backport_and_a_sweep_finds_a_missed_one(github, pull, pauses):
    def interfere(request):
        if request.is_write and request.path.endswith("/pulls"):
            raise Lost

    github.merge(pull)
    github.interfere = interfere
    github.cli("post", "--all", token="app")
    assert (list(github.pulls), "pull request 2" in said(github)) == ([1, 2], True)


def test_nothing_is_pushed_when_it_should_not_be(github, pull):
    pull["state"] = "closed"
    github.post(pull, token="app")
    assert github.comments[1] == []
    github.merge(pull)
    assert f"Would push {BRANCH}" in github.post(pull, "--dry-run", token="app").err
    github.post(pull)
    assert "needs a GitHub App" in said(github)
    github.land(GOOD | {"NOTES": "swapped"}, "release/2.6")
    github.post(pull)
    assert ("already has this change" in said(github), github.tip(BRANCH)) == (True, "")


@pytest.mark.parametrize("target", ["release/9", "--force x", "../main"])
def test_a_label_that_names_no_branch_is_answered(github, pull, target):
    pull["labels"] = [{"name": f"cherry-pick: {target}"}]
    github.merge(pull)
    github.post(pull, token="app")
    assert "There is no branch" in said(github)


def test_a_backport_of_a_conventional_title_passes_its_rules(github, pull):
    for branch in ("main", "release/2.6"):
        github.land({"checks.toml": 'preset = "conventional"\n'}, branch)
    pull["title"] = "fix: swap the terms"
    github.merge(pull)
    github.post(pull, token="app")
    assert (github.pulls[2]["title"], github.post(github.pulls[2]).code) == ("fix: swap the terms (#1)", 0)
