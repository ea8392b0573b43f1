"""Teams and CODEOWNERS as reviewers."""

import pytest

from checks.bot.gates.code_owners import owners_of, read_code_owners
from tests.checks.bot.sample_repository import GOOD, POLICY

OWNERS = """\
\ufeff# The last match decides.\r
*  @everyone\r
*.js @web # not @this\r
docs/* @writer mail@example.com\r
/apps/ @acme/apps\r
/apps/free\r
**/logs @keeper\r
/with\\ space/ @spacer\r
/pages/[id].py @router\r
/tree/**/* @gardener\r
!*.py @nobody\r
"""


@pytest.mark.parametrize(
    ("path", "owners"),
    [
        ("a.py", ("everyone",)),
        ("deep/a.js", ("web",)),
        ("docs/start.md", ("writer", "mail@example.com")),
        ("docs/build/trouble.md", ("everyone",)),
        ("apps/a/b.js", ("acme/apps",)),
        ("apps/free/b.py", ()),
        ("deeply/nested/logs/today", ("keeper",)),
        ("with space/a", ("spacer",)),
        ("pages/[id].py", ("router",)),
        ("tree/deep/down/a", ("gardener",)),
        ("pages/i.py", ("everyone",)),
    ],
)
def test_patterns_mean_what_they_mean_on_github(tmp_path, path, owners):
    (tmp_path / "CODEOWNERS").write_text(OWNERS)
    assert owners_of(path, read_code_owners(tmp_path)) == owners


def test_each_changed_file_needs_one_of_the_base_branchs_owners(github):
    owners = "/calc/add.py @expert\n/calc/mul.py @acme/multipliers\n/mine.txt @contributor\n"
    approvals = "approvals = [{name = 'This file', reviewers = 'CODEOWNERS'}]"
    github.commit_to_branch({"checks.toml": POLICY + approvals, ".github/CODEOWNERS": owners})
    github.teams["multipliers"] = ["Maintainer"]
    files = GOOD | {"calc/mul.py": "def mul(a, b):\n    return b * a\n", "mine.txt": "", "free.txt": ""}
    pull_request = github.open_pull_request(files)

    def waiting(token="app"):
        return github.post(pull_request, token=token).findings("approval-")

    assert [finding["path"] for finding in waiting()] == ["calc/add.py", "calc/mul.py"]
    github.add_review(pull_request, "expert")
    assert [finding["path"] for finding in waiting()] == ["calc/mul.py"]
    github.add_review(pull_request, "maintainer")
    assert waiting() == []
    assert "cannot see who is in `acme/multipliers`" in waiting("actions")[0]["fix"]

    github.push(pull_request, {".github/CODEOWNERS": "* @contributor\n"})
    assert sorted(finding["rule"] for finding in waiting()) == ["approval-guarded", *["approval-required"] * 2]
