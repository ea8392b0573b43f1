"""The output in docs/bot.md and docs/rules/bot.md is what the bot really produces.

The manual's other examples run on a laptop. These need a GitHub, so they are checked here.
"""

import pytest

from tests.checks.bot.sample_repository import GOOD, POLICY
from tests.checks.repo import ROOT

APPROVAL = """
[[approvals]]
name = "A change to the multiplier"
paths = "/calc/mul.py"
reviewers = ["expert"]
"""
CHANGED_MULTIPLIER = {"calc/mul.py": "def mul(a, b):\n    return b * a\n"}
PORT_IN_USE_LOG = "OSError: [Errno 98] Address already in use\n##[error]Process completed with exit code 1.\n"


def assert_page_shows(page, output):
    assert output.strip()
    assert output.strip() in (ROOT / "docs" / page).read_text()


def assert_rule_page_shows_finding(github, pull_request, rule):
    (finding,) = github.post(pull_request).findings(rule)
    assert_page_shows("rules/bot.md", finding["message"])
    assert_page_shows("rules/bot.md", finding["fix"])


@pytest.mark.parametrize(
    ("rule", "base_files", "changed_files"),
    [
        ("approval-required", {"checks.toml": POLICY + APPROVAL}, CHANGED_MULTIPLIER),
        ("approval-guarded", {}, {".github/workflows/docs.yml": "on: push\n"}),
        ("agreement-unsigned", {"checks.toml": POLICY + "agreement.signers = 'SIGNERS.md'", "SIGNERS.md": "#"}, GOOD),
        ("agreement-signoff", {"checks.toml": POLICY + "agreement.dco = true"}, GOOD),
        ("setup-missing", {"checks.toml": ""}, GOOD),
        ("run-stopped", {"checks.toml": "[coverage]\ntreshold = 80\n"}, GOOD),
    ],
)
def test_a_rules_example(github, rule, base_files, changed_files):
    github.commit_to_branch(base_files)
    assert_rule_page_shows_finding(github, github.open_pull_request(changed_files), rule)


def test_the_example_of_an_unmerged_original(github):
    github.commit_to_branch({}, "release/2.6")
    github.open_pull_request()
    cherry_pick = github.open_pull_request(title="[Cherry-Pick][OP] Swap the terms (#1)", base="release/2.6")
    assert_rule_page_shows_finding(github, cherry_pick, "title-original")


def test_the_example_of_a_review_comment(github):
    github.commit_to_branch({"checks.toml": POLICY + APPROVAL})
    pull_request = github.open_pull_request(CHANGED_MULTIPLIER)
    github.post(pull_request)
    review = github.comment_text(pull_request, "review")
    assert_page_shows("bot.md", review.replace(github.url, "https://github.com"))


def test_the_example_of_a_ci_status(github):
    pull_request = github.open_pull_request()
    github.required_checks = ["unit", "server"]
    run = github.start_run(pull_request["head"])
    github.add_job(run, "unit", "success")
    github.add_job(run, "server", "failure", PORT_IN_USE_LOG)
    github.finish_run(run)
    output = github.cli("status", "--pr", 1).out
    assert_page_shows("bot.md", output.replace(github.url, "https://github.com"))
