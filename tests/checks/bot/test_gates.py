import pytest

from tests.checks.bot.project import GOOD, POLICY

APPROVALS = """
[[approvals]]
name = "The multiplier"
paths = "/calc/mul.py"
reviewers = ["@Expert"]

[[approvals]]
name = "A new environment variable"
paths = "*.py"
added = 'os\\.getenv\\('
reviewers = "maintainer"
"""


def test_only_a_named_persons_standing_approval_of_the_current_head_counts(github):
    github.land({"checks.toml": POLICY + APPROVALS})
    pull = github.propose({"calc/mul.py": "X = 1\n"})
    for act, code in (
        (lambda: github.review(pull, "maintainer"), 1),
        (lambda: github.review(pull, "expert"), 0),
        (lambda: github.review(pull, "expert", "COMMENTED"), 0),
        (lambda: github.push(pull, {"calc/mul.py": "X = 2\n"}), 1),
        (lambda: github.review(pull, "expert"), 0),
        (lambda: github.review(pull, "expert", "CHANGES_REQUESTED"), 1),
    ):
        act()
        assert github.post(pull).code == code
    assert "The multiplier needs an approval of this commit from one of `Expert`" in github.text(pull, "review")


def test_a_pattern_in_added_lines_demands_an_approval_at_that_line(github):
    github.land({"checks.toml": POLICY + APPROVALS, "calc/old.py": "os.getenv('OLD')\n"})
    files = {
        "calc/old.py": "os.getenv('OLD')\nx = 1\n",
        "calc/new.py": "x = 1\nos.getenv('NEW')\n",
        "a.md": "os.getenv(",
    }
    (finding,) = github.post(github.propose(files | {".gitattributes": "* -diff\n"})).findings("approval-")
    assert (finding["path"], finding["line"]) == ("calc/new.py", 2)


@pytest.mark.parametrize(
    ("files", "guarded"),
    [
        ({".github/workflows/new.yml": "on: push"}, True),
        ({"tools/gate.py": "x = 1"}, True),
        ({"pyproject.toml": "[tool.checks]"}, True),
        ({"checks.toml": None, "kept.toml": POLICY}, True),
        ({"pyproject.toml": "[tool.ruff]"}, False),
    ],
)
def test_what_decides_the_checks_needs_a_maintainers_approval(github, files, guarded):
    github.land({"checks.toml": POLICY + "bot.guarded = '/tools/'"})
    pull = github.propose(files)
    github.review(pull, "expert")
    assert github.post(pull).rules() == [("approval-guarded", "error")] * guarded
    github.review(pull, "maintainer")
    assert github.post(pull).code == 0


def test_a_policy_may_let_maintainers_approve_their_own(github):
    files = {".github/workflows/new.yml": "on: push"}
    own, other = github.propose(files, author="maintainer"), github.propose(files, message="Other")
    assert github.post(own).code == 1
    github.land({"checks.toml": POLICY + "bot.self-approval = true"})
    assert (github.post(own).code, github.post(other).code) == (0, 1)


def test_a_release_pull_requests_original_must_really_be_merged(github):
    github.land({}, "release/2.6")
    original = github.propose()
    pick = github.propose(title="[Cherry-Pick][OP] Swap (#99)", base="release/2.6")
    assert "99, which is not a pull request" in github.post(pick).findings("title-original")[0]["message"]
    pick["title"] = "[Cherry-Pick][OP] Swap for #99 (#1)"
    assert "1, which is not merged" in github.post(pick).findings("title-original")[0]["message"]
    github.merge(original)
    assert github.post(pick).code == 0


@pytest.mark.parametrize(
    ("line", "signed"),
    [
        *((line, True) for line in ("contributor", "- @Contributor (2026-01-02)", "contributor,2026-01-02\r")),
        *(
            (line, False)
            for line in ("# contributor", "contributors", "contributor agreements follow", "test@example.com")
        ),
    ],
)
def test_signers_in_a_file(github, line, signed):
    github.land({"checks.toml": POLICY + "agreement.signers = 'SIGNERS.md'", "SIGNERS.md": f"# Signers\n\n{line}\n"})
    assert github.post(github.propose()).rules() == [("agreement-unsigned", "error")] * (not signed)


def test_every_commits_author_signs_and_may_do_so_in_the_pull_request_itself(github, monkeypatch):
    github.land({"checks.toml": POLICY + "agreement.signers = 'SIGNERS'", "SIGNERS": "contributor\n"})
    pull = github.propose()
    monkeypatch.setenv("GIT_AUTHOR_EMAIL", "second@example.com")
    github.push(pull, {"README.md": "x"})
    assert "`second@example.com`" in github.post(pull).findings("agreement-")[0]["message"]
    github.push(pull, {"SIGNERS": "contributor\nSecond Author <Second@example.com>\n"})
    assert github.post(pull).rules() == [("approval-guarded", "error")]


def test_every_commit_is_signed_off_by_its_author(github):
    github.land({"checks.toml": POLICY + "agreement.dco = true"})
    pull = github.propose(GOOD, message="One\n\nSigned-off-by: Test <TEST@example.com>")
    assert github.post(pull).code == 0
    sha = github.push(pull, {"README.md": "x"}, "Two\n\nSigned-off-by: Other <other@example.com>")
    assert github.post(pull).findings("agreement-")[0]["message"].endswith(f"address in `{sha[:7]}`.")


@pytest.mark.parametrize(("author", "rules"), [("contributor", ["description-missing"]), ("dependabot[bot]", [])])
def test_a_bot_is_held_to_the_title_rules_but_not_to_the_template(github, author, rules):
    pull = github.propose(title="Bump a from 1 to 2", body="## Release notes\n\nNone.")
    pull["user"]["login"] = author
    (github.folder / "checks.toml").write_text(POLICY)
    for result in (github.post(pull), github.cli("lint", "--pr", 1, "--format", "json")):
        assert [rule for rule, _ in result.rules()] == ["title-tag", *rules]
