"""The policy's `[[approvals]]`, and who counts as having approved."""

from tests.checks.bot.sample_repository import POLICY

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
    github.commit_to_branch({"checks.toml": POLICY + APPROVALS})
    pull_request = github.open_pull_request({"calc/mul.py": "X = 1\n"})
    github.add_review(pull_request, "maintainer")
    assert github.post(pull_request).code == 1
    github.add_review(pull_request, "expert")
    assert github.post(pull_request).code == 0
    github.add_review(pull_request, "expert", "COMMENTED")
    assert github.post(pull_request).code == 0

    github.push(pull_request, {"calc/mul.py": "X = 2\n"})
    assert github.post(pull_request).code == 1
    github.add_review(pull_request, "expert")
    assert github.post(pull_request).code == 0
    github.add_review(pull_request, "expert", "CHANGES_REQUESTED")
    assert github.post(pull_request).code == 1
    assert "The multiplier needs an approval of this commit from one of `Expert`" in github.comment_text(
        pull_request, "review"
    )


def test_a_pattern_in_added_lines_demands_an_approval_at_that_line(github):
    github.commit_to_branch({"checks.toml": POLICY + APPROVALS, "calc/old.py": "os.getenv('OLD')\n"})
    files = {
        "calc/old.py": "os.getenv('OLD')\nx = 1\n",
        "calc/new.py": "x = 1\nos.getenv('NEW')\n",
        "a.md": "os.getenv(",
    }
    (finding,) = github.post(github.open_pull_request(files | {".gitattributes": "* -diff\n"})).findings("approval-")
    assert finding["path"] == "calc/new.py"
    assert finding["line"] == 2


def test_a_policy_may_let_maintainers_approve_their_own(github):
    files = {".github/workflows/new.yml": "on: push"}
    own = github.open_pull_request(files, author="maintainer")
    other = github.open_pull_request(files, message="Other")
    assert github.post(own).code == 1
    github.commit_to_branch({"checks.toml": POLICY + "bot.self-approval = true"})
    assert github.post(own).code == 0
    assert github.post(other).code == 1
