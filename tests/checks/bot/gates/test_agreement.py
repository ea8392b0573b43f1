"""The signers file and `Signed-off-by` lines."""

import pytest

from checks.bot.gates.agreement import commits_without_sign_off
from checks.core.change import Commit
from tests.checks.bot.sample_repository import GOOD, POLICY


@pytest.mark.parametrize(
    ("line", "signed"),
    [
        ("contributor", True),
        ("- @Contributor (2026-01-02)", True),
        ("contributor,2026-01-02\r", True),
        ("# contributor", False),
        ("contributors", False),
        ("contributor agreements follow", False),
        ("test@example.com", False),
    ],
)
def test_signers_in_a_file(github, line, signed):
    github.commit_to_branch(
        {"checks.toml": POLICY + "agreement.signers = 'SIGNERS.md'", "SIGNERS.md": f"# Signers\n\n{line}\n"}
    )
    assert github.post(github.open_pull_request()).rules() == ([] if signed else [("agreement-unsigned", "error")])


def test_every_commits_author_signs_and_may_do_so_in_the_pull_request_itself(github, monkeypatch):
    github.commit_to_branch({"checks.toml": POLICY + "agreement.signers = 'SIGNERS'", "SIGNERS": "contributor\n"})
    pull_request = github.open_pull_request()
    monkeypatch.setenv("GIT_AUTHOR_EMAIL", "second@example.com")
    github.push(pull_request, {"README.md": "x"})
    assert "`second@example.com`" in github.post(pull_request).findings("agreement-")[0]["message"]
    github.push(pull_request, {"SIGNERS": "contributor\nSecond Author <Second@example.com>\n"})
    assert github.post(pull_request).rules() == [("approval-guarded", "error")]


def test_every_commit_is_signed_off_by_its_author(github):
    github.commit_to_branch({"checks.toml": POLICY + "agreement.dco = true"})
    pull_request = github.open_pull_request(GOOD, message="One\n\nSigned-off-by: Test <TEST@example.com>")
    assert github.post(pull_request).code == 0
    sha = github.push(pull_request, {"README.md": "x"}, "Two\n\nSigned-off-by: Other <other@example.com>")
    assert github.post(pull_request).findings("agreement-")[0]["message"].endswith(f"address in `{sha[:7]}`.")


def test_a_sign_off_matches_its_authors_address_in_any_case():
    assert (
        commits_without_sign_off([Commit("1", "Test@Example.com", "One", "Signed-off-by: Test <test@example.COM>")])
        == []
    )
